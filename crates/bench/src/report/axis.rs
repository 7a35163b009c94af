//! An axis with round ticks.

/// Values that span this factor or more get a logarithmic axis, where the caller allows one.
const WIDE_SPAN: f64 = 30.0;

pub struct Axis {
    pub is_log: bool,
    /// At least two, ascending. The first and the last are the axis's ends.
    pub ticks: Vec<f64>,
}

impl Axis {
    /// `values` are finite, and none is negative. A linear axis starts at zero.
    pub fn fit(values: impl Iterator<Item = f64>, may_be_log: bool) -> Self {
        let (least, most) = values.fold((f64::MAX, 0.0f64), |(least, most), value| (least.min(value), most.max(value)));
        if may_be_log && least > 1e-9 && most / least >= WIDE_SPAN {
            let powers = least.log10().floor() as i32..=most.log10().ceil() as i32;
            return Self { is_log: true, ticks: powers.map(|power| 10f64.powi(power)).collect() };
        }
        let most = if most > 1e-9 { most } else { 1.0 };
        let unit = 10f64.powf((most / 5.0).log10().floor());
        let stride = [1.0, 2.0, 5.0].map(|times| times * unit).into_iter().find(|stride| stride * 5.0 >= most);
        let stride = stride.unwrap_or(10.0 * unit);
        Self { is_log: false, ticks: (0..=(most / stride).ceil() as u32).map(|at| f64::from(at) * stride).collect() }
    }

    /// From 0 at the first tick to 1 at the last.
    pub fn share(&self, value: f64) -> f64 {
        let scaled = |value: f64| if self.is_log { value.ln() } else { value };
        let (first, last) = (scaled(self.ticks[0]), scaled(self.ticks[self.ticks.len() - 1]));
        (scaled(value) - first) / (last - first)
    }
}

/// With three significant digits, and no zeros after the point.
pub fn short(value: f64) -> String {
    match value {
        1e6.. => short(value / 1e6) + "M",
        1e4.. => short(value / 1e3) + "k",
        _ => {
            let decimals = (2.0 - value.log10().floor()).clamp(1.0, 12.0) as usize;
            let text = format!("{:.decimals$}", if value >= 100.0 { value.round() } else { value });
            text.trim_end_matches('0').trim_end_matches('.').to_owned()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_short() {
        let found = [0.0, 0.00123456, 0.1 + 0.2, 10.0, 23.75, 100.0, 1305.95, 20_000.0, 1_250_000.0].map(short);
        assert_eq!(found, ["0", "0.00123", "0.3", "10", "23.8", "100", "1306", "20k", "1.25M"]);
    }

    #[test]
    fn every_value_lies_on_its_axis() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let mut value = || if random.u8(..8) == 0 { 0.0 } else { 10f64.powf(random.f64() * 8.0 - 3.0) };
            let values = [value(), value(), value()];
            let values = &values[..random.usize(1..=3)];
            let axis = Axis::fit(values.iter().copied(), random.bool());
            assert!((2..=10).contains(&axis.ticks.len()), "{values:?}");
            assert!(values.iter().all(|&value| (-1e-9..=1.0 + 1e-9).contains(&axis.share(value))), "{values:?}");
        }
    }
}
