# vLLM with kvkeep, on one GPU for each pod. docs/kubernetes.md explains it. It has not run on a cluster.
apiVersion: v1
kind: Service
metadata:
  name: llm
spec:
  selector:
    app: llm
  ports:
    - name: http
      port: 8000
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: llm
spec:
  serviceName: llm
  replicas: 1
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: llm
  template:
    metadata:
      labels:
        app: llm
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      containers:
        - name: vllm
          image: registry.example.com/vllm-kvkeep:0.36.0
          command: [sh, -ec]
          # To Kubernetes, $$ is a plain $.
          args:
            - |
              config=$$(kvkeep vllm-config)
              exec vllm serve "$MODEL" --port 8000 --kv-transfer-config "$config"
          env:
            - {name: MODEL, value: Qwen/Qwen3-8B}
            - {name: HF_HOME, value: /data/huggingface}
            - {name: KVKEEP_RAM, value: 64Gi}
            - {name: KVKEEP_RAM_FOLDER, value: /dev/shm/kvkeep}
            - {name: KVKEEP_DISK, value: /data/kv}
            - {name: KVKEEP_DISK_SIZE, value: 800Gi}
            - {name: KVKEEP_KEY_FILE, value: /etc/kvkeep/key}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "8", memory: 96Gi}
            limits: {memory: 96Gi, nvidia.com/gpu: 1}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: data, mountPath: /data}
            - {name: key, mountPath: /etc/kvkeep, readOnly: true}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 72Gi}
        - name: key
          secret: {secretName: kvkeep-key, defaultMode: 256}  # 0400
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        storageClassName: local-nvme
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 1Ti}
