# ray up cluster.yaml
#
# A CPU head and one GPU node on AWS. It passes Ray's validation and has not been run on a cloud.
# Run folders need a disk that all nodes mount, such as EFS; see docs/clusters.md.
cluster_name: raytune-llm
max_workers: 1

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 300}
  gpu:
    # A job is checked against the nodes that are up, so these do not start from zero.
    min_workers: 1
    resources: {}
    max_workers: 1
    node_config:
      InstanceType: g6.12xlarge
      BlockDeviceMappings: *disk

file_mounts:
  ~/raytune-llm: .
rsync_exclude: ["**/.git", "**/.git/**"]
rsync_filter: [.gitignore]

setup_commands:
  - test -d ~/env || conda create --yes --prefix ~/env python=3.11
  - grep -q 'env/bin' ~/.bashrc || echo 'export PATH=~/env/bin:$PATH' >> ~/.bashrc
  - cd ~/raytune-llm && ~/env/bin/pip install --constraint constraints.txt --editable . boto3
head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - cd ~/raytune-llm && ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - cd ~/raytune-llm && ray start --address=$RAY_HEAD_IP:6379
