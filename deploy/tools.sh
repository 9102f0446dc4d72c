#!/bin/sh
# Prints a folder that holds helm, kubectl, etcd and the Kubernetes servers: K8S_BIN if it is set,
# or else .tools/k8s/bin, which micromamba fills on first use.
set -eu
prefix="$(cd "$(dirname "$0")/.." && pwd)/.tools/k8s"
if [ -z "${K8S_BIN:-}" ] && [ ! -x "$prefix/bin/helm" ]; then
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge \
        kubernetes-server kubernetes-client kubernetes-helm etcd docker-compose >&2
fi
echo "${K8S_BIN:-$prefix/bin}"
