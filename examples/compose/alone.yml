# Standalone stackproof. Alerts use the channels in stackproof/config.yml. The status page is
# http://127.0.0.1:10462/. Start it with: docker compose -f alone.yml up -d --build
name: stackproof

services:
  stackproof:
    image: stackproof
    build: {context: ../.., dockerfile: packaging/Dockerfile}
    restart: unless-stopped
    # The host network is required to test the ports that other containers publish.
    network_mode: host
    environment:
      STACKPROOF_LISTEN_ADDRESS: 127.0.0.1:10462
    volumes:
      # The socket grants root on the host: a client can start any container and mount any
      # directory. A read-only mount does not restrict this access.
      - /var/run/docker.sock:/var/run/docker.sock
      # For the host's disks, journal and Compose files. This mount lets stackproof read every file on the host.
      - /:/host:ro
      - /etc/localtime:/etc/localtime:ro
      - ./stackproof:/etc/stackproof:ro
      - state:/var/lib/stackproof
    # To read SMART data, list each disk. NVMe disks need SYS_ADMIN too.
    # cap_add: [SYS_RAWIO]
    # devices: [/dev/sda]

volumes:
  state:
