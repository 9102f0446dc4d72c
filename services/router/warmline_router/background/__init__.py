"""What happens between a conversation's turns."""
