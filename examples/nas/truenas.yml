# A custom app for TrueNAS 24.10 or later. Replace `tank` with your pool, create the two directories
# below, and paste this under Apps, Discover Apps, Install via YAML.
# Afterwards, in the shell: sudo docker exec -it stackproof stackproof init
services:
  stackproof:
    image: stackproof
    container_name: stackproof
    restart: unless-stopped
    network_mode: host
    environment:
      # Anyone on the network can read the status page, on port 10462.
      STACKPROOF_LISTEN_ADDRESS: ":10462"
    volumes:
      # Access to the socket is equivalent to root access.
      - /var/run/docker.sock:/var/run/docker.sock
      - /:/host:ro
      - /etc/localtime:/etc/localtime:ro
      - /mnt/tank/apps/stackproof/config:/etc/stackproof
      - /mnt/tank/apps/stackproof/state:/var/lib/stackproof
    # To read SMART data, list each disk:
    # cap_add: [SYS_RAWIO]
    # devices: [/dev/sda, /dev/sdb]
