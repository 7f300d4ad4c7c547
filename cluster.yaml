# A distpack cluster on AWS. docs/cluster.md has the steps that come before `ray up cluster.yaml`.
cluster_name: distpack
max_workers: 20
upscaling_speed: 2.0
idle_timeout_minutes: 3

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false
  # Ray's own group admits SSH from anywhere, and everything else only from the cluster's nodes.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    # The driver plans and reduces here. Without CPUs, the head runs no other work.
    resources: {CPU: 0}
    node_config:
      InstanceType: m7a.2xlarge
      # Ray's default image is Ubuntu 18.04, whose C library is too old for pyarrow's wheels.
      ImageId: resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 100}}]
      IamInstanceProfile: {Name: distpack}
      MetadataOptions: {HttpTokens: required}
  worker:
    min_workers: 0
    max_workers: 20
    resources: {}
    node_config:
      InstanceType: m7a.8xlarge
      ImageId: resolve:ssm:/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id
      BlockDeviceMappings: [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 100}}]
      IamInstanceProfile: {Name: distpack}
      MetadataOptions: {HttpTokens: required}
      InstanceMarketOptions: {MarketType: spot}

file_mounts:
  ~/distpack-wheel: ./dist
  ~/.ray/auth_token: ~/.ray/auth_token

setup_commands:
  - chmod 600 ~/.ray/auth_token
  - python3 -m pip --version || (sudo apt-get update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-pip)
  - python3 -m pip install --user --break-system-packages uv
  - test -d ~/venv || python3 -m uv venv --python 3.14 ~/venv
  # A node can join only with the head's version of Ray, even if it starts after a new release.
  - python3 -m uv pip install --python ~/venv --compile-bytecode --reinstall-package distpack ~/distpack-wheel/*.whl ray==2.61.0 boto3
  - grep -q RAY_AUTH_MODE ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0' >> ~/.bashrc
  - ~/venv/bin/distpack compile
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n 65536; RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379
