# The registry, the VLM on a GPU, and the light scorer. docs/deployment.md has the steps.
# Secrets come from serving/.env and have no defaults. Every port is published on loopback only.
name: langcbm

services:
  mlflow:
    build: {context: .., dockerfile: serving/mlflow.Dockerfile}
    command:
      - server
      - --app-name=basic-auth
      - --backend-store-uri=sqlite:///mlflow.db
      - --artifacts-destination=artifacts
      - --host=0.0.0.0
      - --port=5000
      - --workers=2
      - --allowed-hosts=localhost:5000,127.0.0.1:5000,mlflow:5000${MLFLOW_PUBLIC_HOST:+,$MLFLOW_PUBLIC_HOST}
    environment:
      MLFLOW_AUTH_ADMIN_PASSWORD: ${MLFLOW_ADMIN_PASSWORD:?set it in serving/.env}
      MLFLOW_FLASK_SERVER_SECRET_KEY: ${MLFLOW_SECRET_KEY:?set it in serving/.env}
      MLFLOW_SERVER_CORS_ALLOWED_ORIGINS: ${MLFLOW_PUBLIC_HOST:+https://$MLFLOW_PUBLIC_HOST}
      MLFLOW_DISABLE_TELEMETRY: "true"
      MLFLOW_MODEL_CATALOG_URI: ""
      MLFLOW_SERVER_ENABLE_JOB_EXECUTION: "false" # these jobs serve only its LLM features
    ports: ["127.0.0.1:5000:5000"]
    volumes: ["mlflow:/mlflow"]
    cap_drop: [ALL]
    restart: unless-stopped

  vlm:
    image: vllm/vllm-openai:v0.36.0
    entrypoint: [vllm, serve]
    command:
      - /weights
      - --served-model-name=langcbm
      - --port=8000
      # vLLM would round float32 weights to bfloat16, which changes a few descriptions.
      - --dtype=${VLM_DTYPE:-float32}
    environment:
      VLLM_API_KEY: ${VLM_API_KEY:?set it in serving/.env}
      VLLM_NO_USAGE_STATS: "1"
      HF_HUB_OFFLINE: "1"
    ports: ["127.0.0.1:8000:8000"] # for `langcbm score` on this machine
    volumes:
      - type: bind
        source: ${RELEASE:?set it in serving/.env}/weights
        target: /weights
        read_only: true
        bind: {create_host_path: false}
    shm_size: 2gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
    restart: unless-stopped

  scorer:
    build: {context: .., dockerfile: serving/Dockerfile}
    # It starts before the VLM is up, and answers 503 for images until then.
    command: [serve, --model=/model, --vlm-url=http://vlm:8000, --host=0.0.0.0, --port=8080]
    environment:
      LANGCBM_TOKEN: ${LANGCBM_TOKEN:?set it in serving/.env}
      LANGCBM_VLM_API_KEY: ${VLM_API_KEY:?set it in serving/.env}
      LANGCBM_VLM_MODEL: langcbm
    ports: ["127.0.0.1:8080:8080"]
    volumes:
      - type: bind
        source: ${RELEASE:?set it in serving/.env}/model
        target: /model
        read_only: true
        bind: {create_host_path: false}
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8080/ready')"]
      start_period: 10m
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    stop_grace_period: 40s # it takes up to 30 to finish its requests
    restart: unless-stopped

volumes:
  mlflow:
