# Bind this account to a cloud role that has bucket-policy.json, or put keys in the Secret.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: treevault
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: treevault
spec:
  replicas: 3
  strategy:
    rollingUpdate: { maxUnavailable: 0 }
  selector:
    matchLabels: { app.kubernetes.io/name: treevault }
  template:
    metadata:
      labels: { app.kubernetes.io/name: treevault }
    spec:
      serviceAccountName: treevault
      enableServiceLinks: false
      terminationGracePeriodSeconds: 75 # The pause below, and TREEVAULT_SHUTDOWN_SECONDS.
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/name: treevault }
      containers:
        - name: treevault
          image: treevault
          envFrom:
            - configMapRef: { name: treevault }
            - secretRef: { name: treevault }
          ports:
            - { name: http, containerPort: 8700 }
          # An outage of the bucket takes a replica out of the Service, and never restarts it.
          readinessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
          livenessProbe:
            httpGet: { path: /livez, port: http }
            timeoutSeconds: 10
            failureThreshold: 6
          startupProbe:
            httpGet: { path: /livez, port: http }
            periodSeconds: 2
            failureThreshold: 150
          lifecycle:
            preStop: # The Service needs a moment to stop sending new requests here.
              exec: { command: [sleep, "5"] }
          resources:
            requests: { cpu: "1", memory: 2Gi, ephemeral-storage: 4Gi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: scratch, mountPath: /tmp }
      volumes:
        - { name: scratch, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: treevault
  labels: { app.kubernetes.io/name: treevault }
spec:
  selector: { app.kubernetes.io/name: treevault }
  ports:
    - { name: http, port: 8700, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: treevault
spec:
  maxUnavailable: 1
  selector:
    matchLabels: { app.kubernetes.io/name: treevault }
