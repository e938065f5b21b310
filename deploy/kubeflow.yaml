# Requires Kubeflow's Training Operator (v1) and two ReadWriteMany claims:
# `hearsay-jobs`, with shop.yaml and its tables; and `hearsay-export`, which kubernetes.yaml serves.
#   kubectl create --filename deploy/kubeflow.yaml
apiVersion: kubeflow.org/v1
kind: TFJob
metadata:
  generateName: hearsay-
spec:
  runPolicy:
    backoffLimit: 10 # Total restarts across all pods.
    activeDeadlineSeconds: 43200
    cleanPodPolicy: Running
  tfReplicaSpecs: # The operator sets TF_CONFIG from these. For one machine, keep only the chief.
    Chief:
      replicas: 1
      # Not ExitCode: it does not retry status 1, with which the other replicas exit when a worker is lost.
      restartPolicy: OnFailure
      template: &pod
        spec:
          automountServiceAccountToken: false
          terminationGracePeriodSeconds: 120 # To write a checkpoint after SIGTERM.
          securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          containers:
            - name: tensorflow # The operator requires this name.
              image: REGISTRY/hearsay-training:latest
              args: ["--config=/jobs/shop.yaml", "--job-dir=/jobs/shop", "export.dir=/export"]
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {memory: 16Gi}
              securityContext: {allowPrivilegeEscalation: false}
              volumeMounts:
                - {name: jobs, mountPath: /jobs}
                - {name: export, mountPath: /export}
          volumes:
            - name: jobs
              persistentVolumeClaim: {claimName: hearsay-jobs}
            - name: export
              persistentVolumeClaim: {claimName: hearsay-export}
    Worker:
      replicas: 1
      restartPolicy: OnFailure
      template: *pod
