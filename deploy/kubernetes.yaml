# kustomization.yaml generates the ConfigMap. Provide the claim `hearsay-export`, which contains the numbered versions.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hearsay
spec:
  replicas: 2
  selector:
    matchLabels: {app: hearsay}
  template:
    metadata:
      labels: {app: hearsay}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8501"
        prometheus.io/path: /monitoring/prometheus/metrics
    spec:
      automountServiceAccountToken: false
      containers:
        - name: serving
          image: tensorflow/serving:2.21.0 # Exports use only ops that this release defines identically.
          command: [tensorflow_model_server]
          args:
            - --port=8500
            - --rest_api_port=8501
            - --model_config_file=/config/models.config
            - --model_config_file_poll_wait_seconds=60
            - --monitoring_config_file=/config/monitoring.config
            - --enable_batching=true
            - --batching_parameters_file=/config/batching.config
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: rest, containerPort: 8501}
          # The status route returns 200 even when every version has failed, so the probe reads its body.
          # The image has bash and grep, but no curl.
          readinessProbe:
            exec:
              command:
                - bash
                - -c
                - >-
                  exec 3<>/dev/tcp/127.0.0.1/8501 &&
                  printf 'GET /v1/models/shop HTTP/1.0\r\n\r\n' >&3 &&
                  grep -q '"state": *"AVAILABLE"' <&3
            periodSeconds: 5
            timeoutSeconds: 3
          startupProbe: # Allows ten minutes for the first load.
            tcpSocket: {port: grpc}
            periodSeconds: 5
            failureThreshold: 120
          livenessProbe:
            tcpSocket: {port: grpc}
          resources: # Memory must hold two versions during a swap.
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            allowPrivilegeEscalation: false
          volumeMounts:
            - {name: export, mountPath: /models/shop, readOnly: true}
            - {name: config, mountPath: /config, readOnly: true}
      volumes:
        - name: export
          persistentVolumeClaim: {claimName: hearsay-export, readOnly: true}
        - name: config
          configMap: {name: hearsay-config}
---
apiVersion: v1
kind: Service
metadata:
  name: hearsay
spec:
  type: ClusterIP # The server has no authentication.
  selector: {app: hearsay}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: rest, port: 8501, targetPort: rest}
