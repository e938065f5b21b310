# EXPORT_DIR=/absolute/path/to/job/export docker compose --file deploy/compose.yaml up
services:
  serving:
    image: tensorflow/serving:2.21.0 # Exports use only ops that this release defines identically.
    entrypoint: [tensorflow_model_server]
    command:
      - --port=8500
      - --rest_api_port=8501
      - --model_config_file=/config/models.config
      - --model_config_file_poll_wait_seconds=60
      - --monitoring_config_file=/config/monitoring.config
      - --enable_batching=true
      - --batching_parameters_file=/config/batching.config
    ports: # Loopback only: the server has no authentication.
      - 127.0.0.1:8500:8500
      - 127.0.0.1:8501:8501
    volumes:
      - type: bind
        source: ${EXPORT_DIR:?Set EXPORT_DIR to the absolute path of an export directory}
        target: /models/shop
        read_only: true
      - type: bind # Mount the directory: a single-file mount does not follow an editor's atomic rename.
        source: .
        target: /config
        read_only: true
    init: true
    restart: unless-stopped
