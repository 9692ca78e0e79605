apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 2
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
    spec:
      nodeSelector:
        nvidia.com/gpu.product: NVIDIA-L40S
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.35.0
          args:
            - Qwen/Qwen3-32B-FP8
            - --served-model-name=chat
            - --max-model-len=40960
          resources:
            limits:
              nvidia.com/gpu: 1
