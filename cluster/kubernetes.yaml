# A cluster for the Dask operator. It needs the Dockerfile's image in a registry that the nodes can pull from, whose
# name goes in place of REGISTRY below, and two secrets:
#
#   docker build -f cluster/Dockerfile -t REGISTRY/qmc-dask . && docker push REGISTRY/qmc-dask
#   cluster/certificates.sh tls
#   kubectl create secret generic qmc-dask-tls --from-file=tls
#   kubectl create secret generic qmc-dask-storage --from-literal=AWS_ACCESS_KEY_ID=… --from-literal=AWS_SECRET_ACCESS_KEY=…
#
# The operator cannot speak TLS to the scheduler, so set the number of workers here and do not autoscale. To scale down,
# it first asks the port named http-dashboard, and fails if nothing answers. That port serves only a health check, so
# the operator goes on to remove the newest workers, which a fit survives.
apiVersion: kubernetes.dask.org/v1
kind: DaskCluster
metadata:
  name: qmc-dask
spec:
  scheduler:
    spec:
      containers:
        - name: scheduler
          image: REGISTRY/qmc-dask
          args:
            - dask
            - scheduler
            - --protocol=tls
            - --preload=qmc_dask.parallel.tls
            - --no-dashboard
            - --dashboard-address=:8787
            - --tls-ca-file=/tls/ca.pem
            - --tls-cert=/tls/cert.pem
            - --tls-key=/tls/key.pem
          env:
            - {name: DASK_DISTRIBUTED__SCHEDULER__HTTP__ROUTES, value: '["distributed.http.health"]'}
          ports:
            - {name: tcp-comm, containerPort: 8786, protocol: TCP}
            - {name: http-dashboard, containerPort: 8787, protocol: TCP}
          readinessProbe:
            tcpSocket: {port: tcp-comm}
          volumeMounts: &mounts
            - {name: tls, mountPath: /tls, readOnly: true}
      volumes: &volumes
        - name: tls
          secret: {secretName: qmc-dask-tls}
    service:
      type: ClusterIP
      selector:
        dask.org/cluster-name: qmc-dask
        dask.org/component: scheduler
      ports:
        - {name: tcp-comm, port: 8786, targetPort: tcp-comm, protocol: TCP}
        - {name: http-dashboard, port: 8787, targetPort: http-dashboard, protocol: TCP}
  worker:
    replicas: 4
    spec:
      containers:
        - name: worker
          image: REGISTRY/qmc-dask
          args:
            - dask
            - worker
            - tls://qmc-dask-scheduler:8786
            - --preload=qmc_dask.parallel.tls
            - --preload-nanny=qmc_dask.parallel.tls
            - --name=$(DASK_WORKER_NAME)
            - --nthreads=2
            - --memory-limit=8GiB
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
            - --tls-ca-file=/tls/ca.pem
            - --tls-cert=/tls/cert.pem
            - --tls-key=/tls/key.pem
          envFrom:
            - secretRef: {name: qmc-dask-storage}
          resources:
            limits: {cpu: "2", memory: 8Gi}
          volumeMounts: *mounts
      volumes: *volumes
