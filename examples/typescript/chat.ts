// Streams an answer that needs a tool. Usage: npm ci && npm run build && API_KEY=... npm start [ADDRESS]

import { credentials, Metadata } from "@grpc/grpc-js";
import { Conversation, Effort, Role, Turn } from "./gen/warmline/v1/common";
import { ConverseStreamRequest, ConverseStreamResponse, Reply, RouterServiceClient } from "./gen/warmline/v1/router";

const router = new RouterServiceClient(process.argv[2] ?? "127.0.0.1:8788", credentials.createInsecure());
const key = Metadata.fromHttp2Headers({ "x-api-key": process.env.API_KEY });

async function ask(conversation: Conversation): Promise<Reply> {
  const request = ConverseStreamRequest.create({ conversation });
  const events: AsyncIterable<ConverseStreamResponse> = router.converseStream(request, key);
  let reply = Reply.create();
  for await (const event of events) {
    process.stdout.write(event.text ?? "");
    reply = event.reply ?? reply;
  }
  return reply;
}

async function main() {
  const chat = Conversation.create({
    model: "claude-sonnet-4-6",
    effort: Effort.EFFORT_LOW,
    tools: [{ name: "now", description: "The date and time in UTC." }],
    history: [{ role: Role.ROLE_USER, text: "How many days are left in this year?" }],
  });
  for (let step = 0; step < 10; step++) {
    const reply = await ask(chat);
    console.log(`\n[${reply.usage?.outputTokens} tokens, $${reply.costUsd?.toFixed(4) ?? "?"}]`);
    if (!reply.toolCalls.length) break;
    const toolResults = reply.toolCalls.map((call) => ({ callId: call.id, text: new Date().toISOString() }));
    chat.history.push(reply.turn!, Turn.create({ role: Role.ROLE_USER, toolResults }));
  }
}

main().catch((error: Error) => {
  console.error(error.message);
  process.exitCode = 1;
});
