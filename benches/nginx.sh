# shellcheck shell=bash
# Starts nginx, the HTTP and HTTPS target of every scenario.

# NAME OPENSSL_KEY_OPTION...: writes a root, an intermediate and a leaf certificate with such keys.
create_chain() {
  local request=(openssl req -x509 -nodes -days 30 -newkey "${@:2}") prefix=$work_directory/$1
  "${request[@]}" -subj "/CN=$1 root" -keyout "$prefix-root.key" -out "$prefix-root.crt"
  "${request[@]}" -subj "/CN=$1 intermediate" -CA "$prefix-root.crt" -CAkey "$prefix-root.key" \
    -keyout "$prefix-ca.key" -out "$prefix-ca.crt"
  "${request[@]}" -subj /CN=site -CA "$prefix-ca.crt" -CAkey "$prefix-ca.key" -keyout "$prefix.key" -out "$prefix.crt" \
    -addext basicConstraints=CA:false -addext subjectAltName=IP:127.0.0.1
  cat "$prefix-ca.crt" >>"$prefix.crt"
} 2>/dev/null

create_chain ecdsa ec -pkeyopt ec_paramgen_curve:P-256
create_chain rsa rsa:2048
cat /etc/ssl/certs/ca-certificates.crt "$work_directory"/*-root.crt >"$work_directory/roots.pem"
export SSL_CERT_FILE=$work_directory/roots.pem
unset SSL_CERT_DIR

cat >"$work_directory/nginx.conf" <<CONF
daemon off; master_process off; pid $work_directory/nginx.pid;
events { worker_connections 1000; }
http {
  access_log off;
  log_format timestamp '\$msec';
  limit_req_zone \$server_port zone=hang:1m rate=1r/m;
  $(printf "%s_temp_path $work_directory; " client_body fastcgi proxy scgi uwsgi)
  server {
    listen $nginx_address backlog=4096;
    location / { return 200 ok; }
    location /hang/ { limit_req zone=hang burst=1000; limit_req_log_level info; empty_gif; }
    location /broken/ { return 500; }
        location /switch/ { if (-f $work_directory/outage) { return 500; } return 200 ok; }
    location /hook { access_log $work_directory/hook.log timestamp; return 200; }
location /status { stub_status; }
  }
  ssl_protocols TLSv1.2 TLSv1.3;
  server {
    listen $ecdsa_address ssl http2 backlog=4096;
    ssl_certificate $work_directory/ecdsa.crt; ssl_certificate_key $work_directory/ecdsa.key;
    return 200 ok;
  }
  server {
    listen $rsa_address ssl http2 backlog=4096;
    ssl_certificate $work_directory/rsa.crt; ssl_certificate_key $work_directory/rsa.key;
    return 200 ok;
  }
}
CONF
nginx -e stderr -c "$work_directory/nginx.conf" &
wait_for_url "http://$nginx_address/"
