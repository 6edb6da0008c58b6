# stackproof with read-only access to Docker, through docker-socket-proxy. docs/docker.md lists the
# checks that this leaves out. Start it with: docker compose -f socket-proxy.yml up -d --build
name: stackproof

services:
  socket-proxy:
    image: tecnativa/docker-socket-proxy
    restart: unless-stopped
    environment: {CONTAINERS: 1, IMAGES: 1, INFO: 1, NETWORKS: 1}
    ports: ["127.0.0.1:2375:2375"]
    volumes: [/var/run/docker.sock:/var/run/docker.sock:ro]

  stackproof:
    image: stackproof
    build: {context: ../.., dockerfile: packaging/Dockerfile}
    restart: unless-stopped
    network_mode: host
    environment:
      DOCKER_HOST: tcp://127.0.0.1:2375
    volumes:
      - /:/host:ro
      - /etc/localtime:/etc/localtime:ro
      - ./stackproof:/etc/stackproof:ro
      - state:/var/lib/stackproof
    # Hides the host's Docker socket, which /host would otherwise expose.
    tmpfs: [/host/run]

volumes:
  state:
