# One server across three pods: a head with rank 0 and the API servers, and headless nodes with ranks 1 and 2.
# It needs the Secret greenroom, with api-key and node-key.
apiVersion: v1
kind: Service
metadata: {name: greenroom-pool}
spec:
  selector: {app: greenroom-head}
  ports: [{name: http, port: 8000, targetPort: http}]
---
# For the nodes. They also reach random ports of the head, so its name must give the pod's own address, ready or not.
apiVersion: v1
kind: Service
metadata: {name: greenroom-head}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: greenroom-head}
  ports: [{name: nodes, port: 29550}]
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: greenroom-head}
spec:
  serviceName: greenroom-head
  replicas: 1
  selector:
    matchLabels: {app: greenroom-head}
  template:
    metadata:
      labels: {app: greenroom-head}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      terminationGracePeriodSeconds: 145 # the preStop sleep, --shutdown-timeout, and 15 s to exit
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: greenroom
          image: greenroom # as you pushed it
          args:
            - serve
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --host=0.0.0.0
            - --data-parallel-size=3
            - --data-parallel-size-local=1
            - --data-parallel-address=greenroom-head
            - --shutdown-timeout=120
          env:
            - name: GREENROOM_API_KEY
              valueFrom: {secretKeyRef: {name: greenroom, key: api-key}}
            - name: GREENROOM_DATA_PARALLEL_KEY
              valueFrom: {secretKeyRef: {name: greenroom, key: node-key}}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1} # for the CPU, put a cpu limit in place of the GPUs
          ports: [{name: http, containerPort: 8000}]
          startupProbe: # an hour, as --start-timeout; /health gives no answer until the model is fetched
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          livenessProbe: # ten minutes: the supervisor restarts ranks itself, and exits when it gives up
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 60
          lifecycle:
            preStop: # SIGTERM turns new requests away, so first let the Service stop sending them
              exec: {command: [sleep, "10"]}
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm} # for NCCL, when a rank has several GPUs
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 50Gi}}}
---
# A headless node has no HTTP port to probe, and nothing to drain: when it stops, its requests fail over.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: greenroom-node}
spec:
  serviceName: greenroom-node
  replicas: 2
  ordinals: {start: 1} # a pod's number is its rank
  podManagementPolicy: Parallel
  minReadySeconds: 120 # about a start, so that an update takes one node at a time
  selector:
    matchLabels: {app: greenroom-node}
  template:
    metadata:
      labels: {app: greenroom-node}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: greenroom
          image: greenroom # as you pushed it
          args:
            - serve
            - HuggingFaceTB/SmolLM2-360M-Instruct
            - --headless
            - --data-parallel-size=3
            - --data-parallel-size-local=1
            - --data-parallel-address=greenroom-head
            - --data-parallel-start-rank=$(RANK)
          env:
            - name: GREENROOM_DATA_PARALLEL_KEY
              valueFrom: {secretKeyRef: {name: greenroom, key: node-key}}
            - name: RANK
              valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 1} # for the CPU, put a cpu limit in place of the GPUs
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm} # for NCCL, when a rank has several GPUs
      volumes: [{name: shm, emptyDir: {medium: Memory}}]
  volumeClaimTemplates:
    - metadata: {name: cache}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 50Gi}}}
