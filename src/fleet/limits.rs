//! The user's limits on a command: how much runs at once, for how long, and when a rollout stops.

use std::time::Duration;

#[derive(Clone, Debug)]
pub struct FleetLimits {
    /// The most hosts that are worked on at once.
    pub parallel: usize,
    /// Replaces the work's default time limit. Zero means no limit.
    pub timeout: Option<Duration>,
    /// Each batch waits for the one before it. The last size repeats.
    pub batch: Vec<BatchSize>,
    /// How many failures are tolerated. The default is none with `batch`, and otherwise any number.
    pub max_failures: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BatchSize {
    Count(usize),
    Percent(usize),
}

impl Default for FleetLimits {
    fn default() -> Self {
        Self { parallel: 32, timeout: None, batch: Vec::new(), max_failures: None }
    }
}

impl FleetLimits {
    pub fn timeout_or(&self, default_timeout: Option<Duration>) -> Option<Duration> {
        self.timeout.or(default_timeout).filter(|limit| !limit.is_zero())
    }

    pub fn is_rollout(&self) -> bool {
        !self.batch.is_empty() || self.max_failures.is_some()
    }

    pub fn batches(&self, total: usize) -> Vec<usize> {
        let last = self.batch.last().unwrap_or(&BatchSize::Percent(100));
        let mut left = total;
        let sizes = self.batch.iter().chain(std::iter::repeat(last)).map_while(|size| {
            let size = match *size {
                BatchSize::Count(count) => count,
                BatchSize::Percent(percent) => (total * percent).div_ceil(100),
            };
            let size = size.min(left);
            left -= size;
            (size > 0).then_some(size)
        });
        sizes.collect()
    }
}

impl std::str::FromStr for BatchSize {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        match (text.strip_suffix('%').map(str::parse), text.parse()) {
            (Some(Ok(percent @ 1..=100)), _) => Ok(Self::Percent(percent)),
            (None, Ok(count @ 1..)) => Ok(Self::Count(count)),
            _ => Err("a batch is a count from 1, or a share from 1% to 100%"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_size_repeats_and_shares_round_up() {
        for (batch, total, sizes) in
            [("1,25%", 10, &[1, 3, 3, 3][..]), ("4", 6, &[4, 2]), ("9,1%", 3, &[3])]
        {
            let batch = batch.split(',').map(|size| size.parse().unwrap()).collect();
            assert_eq!(FleetLimits { batch, ..FleetLimits::default() }.batches(total), sizes);
        }
        assert_eq!(FleetLimits::default().batches(7), [7]);
        assert!(["0", "0%", "101%", "x", ""].iter().all(|size| size.parse::<BatchSize>().is_err()));
    }
}
