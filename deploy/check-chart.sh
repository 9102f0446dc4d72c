#!/bin/bash
# Installs the chart on a real control plane, on loopback, under the restricted Pod Security profile,
# then upgrades one service alone, which must keep the certificate.
# There is no kubelet, so pods are admitted but never run.
set -euo pipefail
cd "$(dirname "$0")"
PATH="$(./tools.sh):$PATH"
chart=$PWD/helm/warmline
work=$(mktemp -d)
started=()
export KUBECONFIG=$work/kubeconfig KUBECACHEDIR=$work/cache HELM_CACHE_HOME=$work/cache HELM_NAMESPACE=check

finish() {
    local status=$? id
    [ $status = 0 ] || tail -n 15 "$work"/*.log >&2 || true
    for id in "${started[@]}"; do
        kill -KILL "$id" || true
        wait "$id" || true
    done 2>/dev/null
    rm -rf "$work"
}
trap finish EXIT

start() {
    "$@" >"$work/$1.log" 2>&1 &
    started+=($!)
}

eventually() {
    local deadline=$((SECONDS + 120))
    until "$@" >"$work/last-attempt.log" 2>&1; do
        [ $SECONDS -lt $deadline ] || { echo "Gave up on: $*" >&2; return 1; }
        sleep 0.3
    done
}

expect() {
    [ "$2" = "$3" ] || { echo "$1: expected '$2', got '$3'" >&2; return 1; }
}

free_port() {
    python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}

start_control_plane() {
    local etcd port token
    etcd=http://127.0.0.1:$(free_port) port=$(free_port) token=$(openssl rand -hex 16)
    openssl genrsa -out "$work/accounts.key" 2048 2>/dev/null
    echo "$token,admin,1,system:masters" >"$work/tokens.csv"
    start etcd --data-dir "$work/etcd" --listen-client-urls "$etcd" --advertise-client-urls "$etcd" \
        --listen-peer-urls "http://127.0.0.1:$(free_port)"
    start kube-apiserver --etcd-servers "$etcd" --bind-address 127.0.0.1 --advertise-address 127.0.0.1 \
        --secure-port "$port" --endpoint-reconciler-type none --cert-dir "$work/certs" \
        --token-auth-file "$work/tokens.csv" --authorization-mode RBAC --service-cluster-ip-range 10.96.0.0/24 \
        --service-account-issuer https://localhost --service-account-key-file "$work/accounts.key" \
        --service-account-signing-key-file "$work/accounts.key"
    {
        kubectl config set-cluster check --server "https://127.0.0.1:$port" \
            --certificate-authority "$work/certs/apiserver.crt"
        kubectl config set-credentials check --token "$token"
        kubectl config set-context check --cluster check --user check --namespace check
        kubectl config use-context check
    } >/dev/null
    eventually kubectl get --raw /readyz
    start kube-controller-manager --kubeconfig "$KUBECONFIG" --secure-port 0 --leader-elect=false \
        --controllers deployment,replicaset,job,serviceaccount,garbagecollector
}

# Helm waits for the migration Job, so this reports its pod as finished, as a kubelet would.
finish_migration() {
    local pod
    pod=$(kubectl get pods -o name -l app.kubernetes.io/component=migrate --field-selector status.phase=Pending)
    kubectl patch "$pod" --subresource status --type merge --patch '{"status": {"phase": "Succeeded"}}'
}

release() {
    start helm upgrade --install warmline "$chart" --timeout 2m "$@"
    eventually finish_migration
    wait "${started[-1]}"
    unset 'started[-1]'
}

has_pods() {
    expect "pods with $1" "$2" "$(kubectl get pods -o name -l "app.kubernetes.io/component $1" | wc -l)"
}

certificate() {
    kubectl get secret warmline-chart-tls -o 'jsonpath={.data.tls\.crt}' | openssl dgst -sha256
}

generations() {
    kubectl get deployments -o 'jsonpath={range .items[*]}{.metadata.name}={.metadata.generation} {end}'
}

if command -v docker-compose >/dev/null; then # It only reads the file, so it is given no daemon.
    DOCKER_HOST=unix://$work/none WARMLINE_MASTER_KEY=unused POSTGRES_PASSWORD=unused docker-compose config --quiet
    echo "The Compose file is valid."
fi

helm lint --quiet --strict "$chart"
start_control_plane
kubectl create namespace check
kubectl label namespace check pod-security.kubernetes.io/{enforce,warn}=restricted
eventually kubectl get serviceaccount default
if kubectl run unrestricted --image warmline --dry-run=server >/dev/null 2>&1; then
    echo "The restricted profile is not enforced" >&2
    exit 1
fi

for values in values.yaml ci/everything.yaml; do
    helm template warmline "$chart" --values "$chart/$values" |
        kubectl apply --server-side --dry-run=server --warnings-as-errors -f - >/dev/null
done

release --values "$chart/ci/everything.yaml"
eventually has_pods "notin (migrate)" 9 # Two of each, but for the router: no autoscaler runs here.
kubectl create job refresh --from cronjob/warmline-daily
eventually has_pods "in (daily)" 1

before=$(generations) first=$(certificate)
release --values "$chart/ci/everything.yaml" --set services.assembler.image.tag=next
expect "The certificate" "$first" "$(certificate)"
expect "Upgrading the assembler" "${before/assembler=1/assembler=2}" "$(generations)"
eventually has_pods "in (assembler)" 3 # The old two stay until the new one is ready.

before=$(generations)
release --reuse-values --set services.stats.replicas=3,services.answers.enabled=false
before=${before/warmline-answers=1 /}
expect "Scaling stats and removing answers" "${before/stats=1/stats=2}" "$(generations)"
eventually has_pods "in (stats)" 3
echo "The chart installs under the restricted profile, and its services change one at a time."
