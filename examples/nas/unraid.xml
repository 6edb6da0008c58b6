<?xml version="1.0"?>
<!-- An Unraid template. Copy it to /boot/config/plugins/dockerMan/templates-user/my-stackproof.xml. -->
<Container version="2">
  <Name>stackproof</Name>
  <Repository>stackproof</Repository>
  <Network>host</Network>
  <Privileged>false</Privileged>
  <Overview>Monitors containers, disks and backups with functional checks, and sends alerts. To choose where alerts go, run this in Unraid's terminal: docker exec -it stackproof stackproof init</Overview>
  <Category>Tools:Utilities</Category>
  <WebUI>http://[IP]:10462/</WebUI>
  <!-- To read SMART data, add the capability SYS_RAWIO here, and a device for each disk. -->
  <ExtraParams>--restart unless-stopped</ExtraParams>
  <Config Name="Configuration" Target="/etc/stackproof" Default="/mnt/user/appdata/stackproof/config" Mode="rw" Description="The directory of config.yml." Type="Path" Display="always" Required="true" Mask="false">/mnt/user/appdata/stackproof/config</Config>
  <Config Name="State" Target="/var/lib/stackproof" Default="/mnt/user/appdata/stackproof/state" Mode="rw" Description="Onsets, alerts and history." Type="Path" Display="always" Required="true" Mask="false">/mnt/user/appdata/stackproof/state</Config>
  <Config Name="Docker socket" Target="/var/run/docker.sock" Default="/var/run/docker.sock" Mode="rw" Description="Access to this socket is equivalent to root access." Type="Path" Display="always" Required="true" Mask="false">/var/run/docker.sock</Config>
  <Config Name="Host files" Target="/host" Default="/" Mode="ro" Description="Read access to every file, for the checks of disks, arrays and Compose files." Type="Path" Display="always" Required="true" Mask="false">/</Config>
  <Config Name="Listen address" Target="STACKPROOF_LISTEN_ADDRESS" Default=":10462" Mode="" Description="Anyone on the network can read the status page. 127.0.0.1:10462 restricts it to this machine." Type="Variable" Display="always" Required="true" Mask="false">:10462</Config>
</Container>
