//! The CLI context: locates the configuration and the state, and sends requests to the state's
//! owner.

use std::{
    env,
    io::ErrorKind,
    path::{self, Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use jiff::Timestamp;
use tokio::sync::mpsc;

use super::{output, progress::Spinner};
use crate::{
    checks::{self, Check, PlanContext},
    config::{ConfigSource, LoadedConfig},
    daemon::{
        Engine, EngineHandle, EngineResponse, Mode, PersistentState, Request, RequestError,
        StateRequest, control_socket::Connection,
    },
    store::Lock,
    util::{format_duration, format_root_cause, format_unknown_name, shell_quote},
};

/// Where the packaged service keeps its state.
const SERVICE_STATE_DIR: &str = "/var/lib/stackproof";
/// Longer than a default `doctor`, which is what usually holds the lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(90);
/// `serve` sends progress at least once per second, so this long without a message means that it is
/// hung.
const RESPONSE_TIMEOUT: Duration = Duration::from_secs(25);
pub const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(25);

#[derive(clap::Args)]
#[command(next_help_heading = "Global options")]
pub struct GlobalOptions {
    /// The configuration [default: config.yml in ~/.config/stackproof or /etc/stackproof, if there is one]
    #[arg(long, global = true, value_name = "FILE", env = "STACKPROOF_CONFIG")]
    config: Option<PathBuf>,
    /// The directory that stores onsets and suppressions [default: ~/.local/state/stackproof]
    #[arg(long, global = true, value_name = "DIR", env = "STACKPROOF_STATE_DIR")]
    state_dir: Option<PathBuf>,
}

/// The resolved global options.
pub struct CliContext {
    pub checks: &'static [Check],
    pub config_source: ConfigSource,
    explicit_state_dir: Option<PathBuf>,
}

/// The process that owns the state.
enum StateOwner {
    /// The connection, and the state directory.
    Serve(Connection, PathBuf),
    ThisProcess(Lock),
}

/// The owner of the state, for a command that sends several requests.
pub enum EngineConnection {
    /// The state directory of a running `serve`.
    Remote(PathBuf),
    Local(EngineHandle),
}

impl EngineConnection {
    pub async fn send_request(&self, request: Request) -> anyhow::Result<ResponseStream> {
        match self {
            Self::Remote(state_dir) => {
                ResponseStream::from_serve(Connection::open(state_dir).await?, &request).await
            }
            Self::Local(engine) => Ok(ResponseStream::from_engine(engine.clone(), request)),
        }
    }
}

/// The responses to one request.
pub enum ResponseStream {
    /// From a running `serve`, over its control socket.
    Remote(Connection),
    /// From an in-process engine, which stops when `_engine` is dropped.
    Local { receiver: mpsc::UnboundedReceiver<EngineResponse>, _engine: EngineHandle },
}

impl CliContext {
    pub fn new(options: GlobalOptions, checks: &'static [Check]) -> anyhow::Result<Self> {
        let config_source = match options.config {
            Some(file) => ConfigSource::Explicit(path::absolute(file)?),
            None => {
                let directories = resolve_xdg_directory("XDG_CONFIG_HOME", ".config")
                    .into_iter()
                    .chain(["/etc/stackproof".into()]);
                ConfigSource::SearchPaths(
                    directories
                        .flat_map(|directory| {
                            [directory.join("config.yml"), directory.join("config.yaml")]
                        })
                        .collect(),
                )
            }
        };
        Ok(Self {
            checks,
            config_source,
            explicit_state_dir: options.state_dir.map(path::absolute).transpose()?,
        })
    }

    /// Returns a copy of this context without a configuration file.
    pub fn without_config(&self) -> Self {
        Self {
            config_source: ConfigSource::SearchPaths(Vec::new()),
            explicit_state_dir: self.explicit_state_dir.clone(),
            ..*self
        }
    }

    /// Returns the valid categories and check ids.
    pub fn list_check_names(&self) -> Vec<&'static str> {
        checks::list_selector_names(self.checks)
    }

    /// Rejects any name in `checks` that is neither a category nor a check id.
    pub fn validate_check_names(&self, checks: &[String]) -> Result<(), RequestError> {
        let names = self.list_check_names();
        match checks.iter().find(|check| !names.contains(&check.as_str())) {
            Some(unknown_name) => {
                Err(RequestError::Invalid(format_unknown_name("check", unknown_name, names)))
            }
            None => Ok(()),
        }
    }

    pub fn resolve_state_dir(&self) -> Result<PathBuf, RequestError> {
        (self
            .explicit_state_dir
            .clone()
            .or_else(|| resolve_xdg_directory("XDG_STATE_HOME", ".local/state")))
        .ok_or_else(|| {
            RequestError::Invalid(
                "there is no home directory to store state in; pass --state-dir".into(),
            )
        })
    }

    /// Returns the command line by which a remedy invokes this program with the same state
    /// directory.
    pub fn format_command(&self) -> String {
        match &self.explicit_state_dir {
            Some(directory) if directory != Path::new(SERVICE_STATE_DIR) => {
                format!("stackproof --state-dir {}", shell_quote(directory.display()))
            }
            _ => "stackproof".into(),
        }
    }

    /// Connects to the `serve` that owns the state, or else acquires the lock, waiting for any
    /// other command that holds it.
    async fn find_state_owner(&self) -> anyhow::Result<StateOwner> {
        if self.explicit_state_dir.is_none() {
            match Connection::open(Path::new(SERVICE_STATE_DIR)).await {
                Ok(connection) => {
                    return Ok(StateOwner::Serve(connection, SERVICE_STATE_DIR.into()));
                }
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    output::print_stderr(format_args!(
                        "Accessing the service in {SERVICE_STATE_DIR} requires sudo, so this command uses your own store."
                    ));
                }
                Err(_) => {}
            }
        }
        let state_dir = self.resolve_state_dir()?;
        let started_at = Instant::now();
        let mut has_warned = false;
        loop {
            match Connection::open(&state_dir).await {
                Ok(connection) => return Ok(StateOwner::Serve(connection, state_dir)),
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    bail!(
                        "cannot use the store in {}: {}",
                        state_dir.display(),
                        format_root_cause(&error)
                    );
                }
                Err(_) => {}
            }
            if let Some(lock) = Lock::try_acquire(&state_dir)? {
                return Ok(StateOwner::ThisProcess(lock));
            }
            if started_at.elapsed() > LOCK_TIMEOUT {
                bail!(
                    "another process has held {} for {}",
                    state_dir.display(),
                    format_duration(LOCK_TIMEOUT)
                );
            }
            if started_at.elapsed().as_secs() >= 1 && !std::mem::replace(&mut has_warned, true) {
                output::print_stderr(format_args!(
                    "Waiting for another process to finish with {}.",
                    state_dir.display()
                ));
            }
            tokio::time::sleep(LOCK_POLL_INTERVAL).await;
        }
    }

    /// Sends `request`, which needs the configuration, to `serve` or to an in-process engine.
    pub async fn send_request(&self, request: Request) -> anyhow::Result<ResponseStream> {
        // `serve` may have secrets in its environment that this shell lacks. Any other
        // configuration error is fatal, whichever process handles the request.
        let loaded_config = match self.config_source.load(&self.list_check_names()) {
            Err(error) if !error.is_unresolved_reference => return Err(error.into()),
            loaded_config => loaded_config,
        };
        match self.find_state_owner().await? {
            StateOwner::Serve(connection, _) => {
                ResponseStream::from_serve(connection, &request).await
            }
            StateOwner::ThisProcess(lock) => Ok(ResponseStream::from_engine(
                self.start_local_engine(lock, loaded_config?)?,
                request,
            )),
        }
    }

    /// Returns the only response to `request`, which needs the list of services and proofs. Unlike
    /// `send_request`, it reads the configuration only if no `serve` is running.
    pub async fn get_response(&self, request: Request) -> anyhow::Result<EngineResponse> {
        let mut responses = match self.find_state_owner().await? {
            StateOwner::Serve(connection, _) => {
                ResponseStream::from_serve(connection, &request).await?
            }
            StateOwner::ThisProcess(lock) => {
                let loaded_config = self.config_source.load(&self.list_check_names())?;
                ResponseStream::from_engine(self.start_local_engine(lock, loaded_config)?, request)
            }
        };
        let _spinner = Spinner::start("Accessing the store");
        responses.next().await
    }

    /// Finds the running `serve`, or starts an engine that runs until the result is dropped.
    pub async fn connect_engine(&self) -> anyhow::Result<EngineConnection> {
        Ok(match self.find_state_owner().await? {
            StateOwner::Serve(_, state_dir) => EngineConnection::Remote(state_dir),
            StateOwner::ThisProcess(lock) => EngineConnection::Local(
                self.start_local_engine(lock, self.config_source.load(&self.list_check_names())?)?,
            ),
        })
    }

    fn start_local_engine(
        &self,
        lock: Lock,
        loaded_config: LoadedConfig,
    ) -> anyhow::Result<EngineHandle> {
        let plan_context = PlanContext::from_config(loaded_config);
        let state_dir = lock.state_dir().to_owned();
        let state =
            Spinner::run_with("Opening the store", || PersistentState::open(lock, self.checks))?;
        let (engine, handle) =
            Engine::new(state, plan_context, state_dir, self.format_command(), Mode::OnDemand);
        tokio::spawn(engine.run());
        Ok(handle)
    }

    /// Succeeds if a `serve` owns the state and responds. Never acquires the lock.
    pub async fn ping_server(&self) -> anyhow::Result<()> {
        let state_dir = self.resolve_state_dir()?;
        let service_state_dir = Path::new(SERVICE_STATE_DIR);
        let connect_result = match Connection::open(&state_dir).await {
            Err(_) if self.explicit_state_dir.is_none() => {
                Connection::open(service_state_dir).await
            }
            connect_result => connect_result,
        };
        let connection = connect_result
            .ok()
            .with_context(|| format!("no `serve` holds {}", state_dir.display()))?;
        ResponseStream::from_serve(connection, &Request::State(StateRequest::ListSuppressions))
            .await?
            .next()
            .await
            .map(drop)
    }

    /// Executes `request` in the process that owns the state.
    pub async fn send_state_request(
        &self,
        request: StateRequest,
    ) -> anyhow::Result<EngineResponse> {
        Ok(self.send_state_request_with_owner(request).await?.0)
    }

    /// Like `send_state_request`, and also returns whether `serve` handled `request`.
    pub async fn send_state_request_with_owner(
        &self,
        request: StateRequest,
    ) -> anyhow::Result<(EngineResponse, bool)> {
        let owner = self.find_state_owner().await?;
        let _spinner = Spinner::start("Accessing the store");
        Ok(match owner {
            StateOwner::ThisProcess(lock) => (
                PersistentState::open(lock, self.checks)?
                    .handle_request(request, Timestamp::now())
                    .await?,
                false,
            ),
            StateOwner::Serve(connection, _) => (
                ResponseStream::from_serve(connection, &Request::State(request))
                    .await?
                    .next()
                    .await?,
                true,
            ),
        })
    }
}

impl ResponseStream {
    fn from_engine(engine: EngineHandle, request: Request) -> Self {
        Self::Local { receiver: engine.send_request(request), _engine: engine }
    }

    async fn from_serve(mut connection: Connection, request: &Request) -> anyhow::Result<Self> {
        connection.send(request).await?;
        Ok(Self::Remote(connection))
    }

    /// Returns the next response. `EngineResponse::Error` becomes an `Err`.
    pub async fn next(&mut self) -> anyhow::Result<EngineResponse> {
        let response = match self {
            Self::Local { receiver, .. } => receiver.recv().await,
            Self::Remote(connection) => {
                let response = tokio::time::timeout(RESPONSE_TIMEOUT, connection.receive()).await;
                response.ok().context("`serve` holds the store, but is not responding")??
            }
        };
        match response.context("`serve` stopped before it responded")? {
            EngineResponse::Error(error) => Err(error.into()),
            response => Ok(response),
        }
    }
}

/// Returns the error for a response of the wrong type.
pub fn build_unexpected_response_error() -> anyhow::Error {
    anyhow::anyhow!("`serve` sent a response of the wrong type, and may be a different version")
}

/// Returns stackproof's directory under `$variable`, or else under `home_relative_path` in the home
/// directory.
fn resolve_xdg_directory(variable: &str, home_relative_path: &str) -> Option<PathBuf> {
    let configured_base =
        env::var_os(variable).map(PathBuf::from).filter(|base| base.is_absolute());
    Some(
        configured_base
            .or_else(|| Some(env::home_dir()?.join(home_relative_path)))?
            .join("stackproof"),
    )
}
