//! When a limit is met, when to look again, and how long to bear with PID 1. It reads no clock.

use std::time::Duration;

use dago_agent::Limit;
use dago_jail::Usage;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
/// How long PID 1 may sit idle with an order.
const IDLE_PATIENCE: Duration = Duration::from_secs(1);
/// How long it may work at one, besides a second for each 256 KiB of storage. It may have a
/// hundredth of a core.
const BUSY_PATIENCE: Duration = Duration::from_secs(60);
/// A longer gap between two looks was a pause of the supervisor's own.
const LONGEST_STEP: Duration = Duration::from_millis(200);

/// The limits that the kernel does not hold by itself. The others show in a [`Usage`].
#[derive(Debug, Clone, Copy)]
pub struct Limits {
    pub cpu_time: Duration,
    pub wall_time: Duration,
    pub cores: f64,
}

impl Limits {
    /// Those that are met, the most telling first.
    pub fn met(&self, usage: &Usage, elapsed: Duration) -> impl Iterator<Item = Limit> + use<> {
        let all = [
            (usage.out_of_memory, Limit::Memory),
            (usage.disk.is_some(), Limit::Disk),
            (usage.cpu >= self.cpu_time, Limit::CpuTime),
            (elapsed >= self.wall_time, Limit::WallTime),
            (usage.out_of_pids, Limit::Pids),
            (usage.out_of_storage, Limit::Storage),
        ];
        all.into_iter().filter_map(|(is_met, limit)| is_met.then_some(limit))
    }

    /// How long the next look can wait, if the memory can wait for `longest`.
    pub fn interval(&self, usage: &Usage, elapsed: Duration, longest: Duration) -> Duration {
        let cpu_left = self.cpu_time.saturating_sub(usage.cpu) / (self.cores.ceil() as u32).max(2);
        longest.min(cpu_left.max(SHORTEST_INTERVAL)).min(self.wall_time.saturating_sub(elapsed))
    }
}

/// At the others, only the call that meets them fails.
pub fn is_fatal(limit: Limit) -> bool {
    !matches!(limit, Limit::Pids | Limit::Storage | Limit::MaxHops)
}

/// What PID 1 is found doing while it has an order.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Activity {
    /// Asleep or stopped, with nothing to wait for.
    Idle,
    Busy,
    /// What it has written has not been read yet.
    WaitsForUs,
}

/// What is left of our patience with one order.
pub struct Patience {
    idle: Duration,
    busy: Duration,
}

impl Patience {
    pub fn new(storage: u64) -> Self {
        Self { idle: IDLE_PATIENCE, busy: BUSY_PATIENCE + Duration::from_secs(storage >> 18) }
    }

    /// Takes a look that was made `step` after the last. Returns whether any patience is left.
    pub fn lasts(&mut self, activity: Activity, step: Duration) -> bool {
        let step = step.min(LONGEST_STEP);
        match activity {
            Activity::Idle => self.idle = self.idle.saturating_sub(step),
            Activity::Busy | Activity::WaitsForUs => self.idle = IDLE_PATIENCE,
        }
        if activity != Activity::WaitsForUs {
            self.busy = self.busy.saturating_sub(step);
        }
        !self.idle.is_zero() && !self.busy.is_zero()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn millis(count: u64) -> Duration {
        Duration::from_millis(count)
    }

    #[test]
    fn a_limit_is_met_at_its_value_and_memory_comes_first() {
        let limits = Limits { cpu_time: millis(500), wall_time: millis(900), cores: 1.0 };
        let met = |usage: &Usage, elapsed| Vec::from_iter(limits.met(usage, millis(elapsed)));
        let mut usage = Usage { cpu: millis(499), ..Usage::default() };
        assert_eq!(met(&usage, 899), []);
        assert_eq!(met(&usage, 900), [Limit::WallTime]);
        (usage.cpu, usage.out_of_memory, usage.out_of_pids) = (millis(500), true, true);
        assert_eq!(met(&usage, 900), [Limit::Memory, Limit::CpuTime, Limit::WallTime, Limit::Pids]);
    }

    /// A jail that uses any part of its cores, looked at as the loop would.
    #[test]
    fn no_jail_gets_far_past_a_time_limit() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let [cpu_time, wall_time] = [(); 2].map(|()| millis(random.u64(1..20_000)));
            let limits = Limits { cpu_time, wall_time, cores: random.f64() * 64.0 + 0.01 };
            let (mut usage, mut elapsed) = (Usage::default(), Duration::ZERO);
            while limits.met(&usage, elapsed).next().is_none() {
                let step = limits.interval(&usage, elapsed, millis(random.u64(5..=1000)));
                assert!(!step.is_zero(), "seed {seed}");
                elapsed += step;
                usage.cpu += step.mul_f64(limits.cores * random.f64());
            }
            assert!(elapsed <= wall_time, "seed {seed}");
            assert!(usage.cpu <= cpu_time + SHORTEST_INTERVAL.mul_f64(limits.cores), "seed {seed}");
        }
    }

    /// How many looks of a tenth of a second patience lasts for, up to 10,000.
    fn looks(activity: impl Fn(usize) -> Activity) -> usize {
        let mut patience = Patience::new(1 << 20);
        (0..10_000).take_while(|&look| patience.lasts(activity(look), millis(100))).count()
    }

    #[test]
    fn pid_1_is_given_up_soon_if_it_idles_and_in_the_end_if_it_only_seems_busy() {
        assert_eq!(looks(|_| Activity::Idle), 9);
        assert_eq!(looks(|_| Activity::Busy), 639);
        assert_eq!(looks(|look| if look % 9 == 0 { Activity::Busy } else { Activity::Idle }), 639);
        assert_eq!(looks(|_| Activity::WaitsForUs), 10_000);
    }

    #[test]
    fn a_pause_of_the_supervisors_is_not_held_against_pid_1() {
        assert!(Patience::new(0).lasts(Activity::Idle, Duration::from_secs(3600)));
    }
}
