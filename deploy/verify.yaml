# Checks the root and every project each night. The result shows in the server's metrics.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: treevault-verify
spec:
  schedule: "17 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0
      template:
        spec:
          restartPolicy: Never
          enableServiceLinks: false
          automountServiceAccountToken: false
          securityContext:
            runAsNonRoot: true
            seccompProfile: { type: RuntimeDefault }
          containers:
            - name: verify
              image: treevault
              args: [verify, --quick] # Without --quick, it reads every stored byte.
              env:
                - { name: TREEVAULT_URL, value: "http://treevault:8700" }
                - name: TREEVAULT_TOKEN
                  valueFrom:
                    secretKeyRef: { name: treevault, key: TREEVAULT_TOKEN }
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: { drop: [ALL] }
