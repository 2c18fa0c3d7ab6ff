# Serves the ensemble `leaves` from a shared registry. See guides/cluster.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: polyvote
spec:
  entrypoint: polyvote serve --ensemble leaves --ray auto --replicas 2-16 --cores 8 --host 0.0.0.0
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"} # no replicas here
      template:
        metadata:
          labels: {app: polyvote}
        spec:
          containers:
            - name: head
              image: &image registry.example/polyvote:cpu-ray
              envFrom: &secrets [{secretRef: {name: polyvote}}]
              resources:
                limits: {cpu: 2, memory: 4Gi}
    workerGroupSpecs:
      - groupName: replicas
        replicas: 2
        minReplicas: 2
        maxReplicas: 16
        rayStartParams: {}
        template:
          metadata:
            labels: {app: polyvote}
          spec:
            containers:
              - name: worker
                image: *image
                envFrom: *secrets
                resources:
                  limits: {cpu: 8, memory: 8Gi} # with `gpu-ray`, add nvidia.com/gpu: 1
  submitterPodTemplate:
    metadata:
      labels: {app: polyvote}
    spec:
      restartPolicy: Never
      containers:
        - {name: submitter, image: *image}
---
apiVersion: v1
kind: Service
metadata:
  name: polyvote-api
spec:
  selector: {app: polyvote, ray.io/node-type: head}
  ports: [{port: 8000}]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: polyvote
spec:
  podSelector:
    matchLabels: {app: polyvote}
  ingress:
    - ports: [{port: 8000}]
    - from:
        - podSelector:
            matchLabels: {app: polyvote}
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/name: kuberay-operator}
