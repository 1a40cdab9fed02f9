apiVersion: apps/v1
kind: Deployment
metadata:
  name: sandbox-serve
spec:
  # One server has the state directory at a time.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app.kubernetes.io/name: sandbox-serve}
  template:
    metadata:
      labels: {app.kubernetes.io/name: sandbox-serve}
    spec:
      serviceAccountName: sandbox-owner
      # The server saves each sandbox's files before it ends.
      terminationGracePeriodSeconds: 600
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        # Otherwise each start would open the state's keys to the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: serve
          image: sandbox
          command: [/sandbox, serve, --file, /etc/sandbox/serve.yaml]
          env:
            - {name: SANDBOX_STATE_DIR, value: /data/state}
            - name: SANDBOX_API_KEY
              valueFrom:
                secretKeyRef: {name: sandbox-api-key, key: key}
          ports:
            - {name: api, containerPort: 3000}
          readinessProbe:
            tcpSocket: {port: api}
          resources:
            requests: {cpu: 250m, memory: 512Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: config, mountPath: /etc/sandbox}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: sandbox-serve}
        - name: config
          configMap: {name: sandbox-serve}
        - name: tmp
          emptyDir: {}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: sandbox-serve
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: sandbox-serve
spec:
  selector: {app.kubernetes.io/name: sandbox-serve}
  ports:
    - {name: api, port: 3000, targetPort: api}
