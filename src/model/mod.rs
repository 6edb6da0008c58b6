//! The data types that all other modules share. No I/O.

mod alerting_status;
mod check_output;
mod check_result;
mod event_impact;
mod finding_options;
mod key;
mod lenient;
mod maintenance;
mod metric;
pub(crate) mod repair;
pub mod state;
mod suppression;
mod trend;

pub use self::{
    alerting_status::{AlertingStatus, ChannelStatus, GroupStatus, Severity},
    check_output::{CheckOutput, CompletedRun, SubjectResult},
    check_result::{AlertDelay, CheckResult, ConfirmedLevel, Diagnosis, LazyDetails, Liveness},
    event_impact::{CATEGORIES, ClassificationState, Impact, ImpactAssessment},
    finding_options::FindingOptions,
    key::{DisplayNames, FindingFilter, FindingKey},
    lenient::deserialize_leniently,
    maintenance::MaintenancePeriod,
    metric::{EmitSample, Labels, MetricDescriptor, MetricKind, MetricSample, MetricSink},
    state::{AlertLevel, CheckState, OverallState, StateReason},
    suppression::{EventFilter, Suppression, SuppressionIndex},
};

pub use self::trend::{CounterTrend, TrendPhase, WearTrend};

pub use self::repair::{RepairAction, StalledDownload};
