# A project for Synology's Container Manager. Create the two directories below in File Station, then
# paste this under Project, Create. Afterwards, over SSH: sudo docker exec -it stackproof stackproof init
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
      - /volume1/docker/stackproof/config:/etc/stackproof
      - /volume1/docker/stackproof/state:/var/lib/stackproof
    # To read SMART data, list each disk:
    # cap_add: [SYS_RAWIO]
    # devices: [/dev/sata1, /dev/sata2]
