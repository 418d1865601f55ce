#!/usr/bin/env bash
# Make a certificate authority and one certificate for a cluster, in the folder given.
# Whoever holds key.pem can run code on the cluster.
set -euo pipefail
umask 077
mkdir -p "${1:?Usage: certificates.sh FOLDER}"
cd "$1"
[[ -e cert.pem ]] && exit

new_key=(-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes)
openssl req -x509 "${new_key[@]}" -days 3650 -subj "/CN=qmc-dask authority" \
    -addext keyUsage=critical,keyCertSign -keyout ca-key.pem -out ca.pem 2> /dev/null
openssl req "${new_key[@]}" -subj /CN=qmc-dask -keyout key.pem 2> /dev/null |
    openssl x509 -req -CA ca.pem -CAkey ca-key.pem -set_serial 1 -days 3650 -out cert.pem \
        -extfile <(echo authorityKeyIdentifier=keyid) 2> /dev/null
rm ca-key.pem
