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
        nvidia.com/gpu.product: NVIDIA-L4
      containers:
        - name: engine
          image: vllm/vllm-openai:v0.35.0
          args:
            - meta-llama/Llama-3.1-8B-Instruct
            - --served-model-name=chat
            - --max-model-len=65536
          resources:
            limits:
              nvidia.com/gpu: 1
