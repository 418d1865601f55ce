#!/usr/bin/env bash
# Start or stop a Dask scheduler here, with workers here or on other hosts.
#
#   cluster.sh start FOLDER             this machine only, on loopback
#   cluster.sh start FOLDER HOST...     workers on each HOST, with TLS
#   cluster.sh stop FOLDER
#
# FOLDER takes the scheduler file, certificates and logs. Every host must see it, and the `dask`
# command, at the same paths. Settings come from the environment:
#
#   WORKERS   processes on each host, which share its cores (default: 1)
#   ADDRESS   by which the hosts reach this machine (default: the one from which ssh reaches the first)
#   PORT      of the scheduler (default: 8786)
#   REMOTE    runs a command line on a host (default: ssh)
set -euo pipefail
action=${1:?Usage: cluster.sh start|stop FOLDER [HOST...]}
mkdir -p "${2:?Give a folder.}"
folder=$(cd "$2" && pwd)
shift 2
dask=$(command -v dask)

if [[ $action == stop ]]; then
    # Workers leave when their scheduler does. The check guards against a process id that was reused.
    pid=$(cat "$folder/scheduler.pid")
    if ps -ww -p "$pid" -o args= | grep -qF "$folder/scheduler.json"; then kill "$pid"; fi
    rm -f "$folder/scheduler.pid" "$folder/scheduler.json"
    exit
fi
if [[ -e $folder/scheduler.pid ]]; then
    echo "A cluster may be running from $folder. Stop it first." >&2
    exit 1
fi

shared=(--scheduler-file "$folder/scheduler.json" --no-dashboard --dashboard-address 127.0.0.1:0)
if (($#)); then
    "$(dirname "$0")/certificates.sh" "$folder/tls"
    tls=(--tls-ca-file "$folder/tls/ca.pem" --tls-cert "$folder/tls/cert.pem" --tls-key "$folder/tls/key.pem")
    shared+=(--protocol tls "${tls[@]}" --preload qmc_dask.parallel.tls)
    # This machine's own name will not do: on Debian it stands for 127.0.1.1.
    address=${ADDRESS:-$(${REMOTE:-ssh} "$1" 'echo "${SSH_CLIENT%% *}"')}
    : "${address:?Set ADDRESS to the address by which the hosts reach this machine.}"
else
    tls=()
    address=127.0.0.1
fi

# A worker that is cut off is given up after a minute, and not after Dask's usual five.
DASK_DISTRIBUTED__SCHEDULER__WORKER_TTL=60s nohup "$dask" scheduler "${shared[@]}" --host "$address" \
    --port "${PORT:-8786}" > "$folder/scheduler.log" 2>&1 &
echo $! > "$folder/scheduler.pid"
until [[ -s $folder/scheduler.json ]]; do
    kill -0 $! 2> /dev/null || { cat "$folder/scheduler.log" >&2; rm "$folder/scheduler.pid"; exit 1; }
    sleep 0.2
done

worker=("$dask" worker "${shared[@]}" --nworkers "${WORKERS:-1}" --death-timeout 60 --preload-nanny qmc_dask.parallel.tls)
if (($#)); then
    for host; do
        line="nohup $(printf '%q ' "${worker[@]}") > $(printf %q "$folder/$host.log") 2>&1 < /dev/null &"
        ${REMOTE:-ssh} "$host" "$line"
    done
else
    nohup "${worker[@]}" --host 127.0.0.1 > "$folder/workers.log" 2>&1 &
fi
echo "Give qmc-dask: --scheduler-file $folder/scheduler.json ${tls[*]}"
