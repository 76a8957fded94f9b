# Two servers of two ranks each, behind one Service. It needs the Secret greenroom, with api-key.
apiVersion: v1
kind: Service
metadata: {name: greenroom}
spec:
  selector: {app: greenroom}
  ports: [{name: http, port: 8000, targetPort: http}]
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: greenroom}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: greenroom}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: greenroom}
spec:
  serviceName: greenroom
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: greenroom}
  template:
    metadata:
      labels: {app: greenroom}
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
            - --data-parallel-size=2
            - --shutdown-timeout=120
          env:
            - name: GREENROOM_API_KEY
              valueFrom: {secretKeyRef: {name: greenroom, key: api-key}}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi, nvidia.com/gpu: 2} # for the CPU, put a cpu limit in place of the GPUs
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
