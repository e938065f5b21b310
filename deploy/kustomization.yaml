# kubectl apply --kustomize deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - kubernetes.yaml
configMapGenerator:
  - name: hearsay-config
    files:
      - models.config
      - batching.config
      - monitoring.config
