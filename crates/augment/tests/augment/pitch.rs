//! Pitch shift and time stretch.

use consort_augment::{PitchShift, TimeStretch, Transform};
use ndarray::{Array2, Axis, concatenate, s};

use crate::applied;
use crate::signals::*;

fn shifted(semitones: f32, rate: u32, audio: Array2<f32>) -> Array2<f32> {
    applied(&PitchShift::new(rate, semitones..=semitones).unwrap(), 0, audio)
}

fn stretched(speed: f32, rate: u32, audio: Array2<f32>) -> Array2<f32> {
    applied(&TimeStretch::new(rate, speed..=speed).unwrap(), 0, audio)
}

fn cents(found_hz: f64, expected_hz: f64) -> f64 {
    1200.0 * (found_hz / expected_hz).log2()
}

#[test]
fn a_shifted_tone_is_within_a_cent_and_keeps_its_level() {
    for (rate, hz) in [(44100, 440.0), (44100, 82.4), (16000, 1000.0), (48000, 3100.0)] {
        for semitones in [-24.0, -7.0, -0.3, 0.1, 5.0, 12.0] {
            let input = tone(hz, rate, rate as usize);
            let audio = shifted(semitones, rate, input.clone());
            assert_near(
                cents(frequency(middle(&audio), rate), hz),
                100.0 * f64::from(semitones),
                1.0,
            );
            assert_near(level_db(middle(&audio)), level_db(&input), 0.3);
        }
    }
}

#[test]
fn a_stretched_tone_keeps_its_pitch_and_ends_on_time() {
    for speed in [0.1, 0.8, 1.03, 1.25, 3.0] {
        let input = tone(330.0, 16000, 16000);
        let audio = stretched(speed, 16000, input.clone());
        let end = ((16000.0 / speed).ceil() as usize).min(16000);
        let sounding = audio.slice(s![.., ..end]).to_owned();
        assert_near(cents(frequency(middle(&sounding), 16000), 330.0), 0.0, 1.0);
        assert_near(level_db(middle(&sounding)), level_db(&input), 0.5);
        assert!(level_db(audio.slice(s![0, end - 200..end - 1])) > -16.0, "{speed}");
        assert!(audio.iter().skip(end + 1).all(|&x| x == 0.0));
    }
}

#[test]
fn a_click_stays_sharp_and_in_its_place() {
    let check = |audio: Array2<f32>, expected: f64| {
        let peak = peak_position(&audio);
        assert_near(peak as f64, expected, 3.0);
        let near = audio.slice(s![0, peak - 44..peak + 44]);
        let share = near.pow2().sum() / audio.pow2().sum();
        assert!(share > 0.9, "{share} of the energy is within a millisecond of {expected}");
    };
    for position in [5000, 7777, 9100] {
        for semitones in [-7.0, -2.0, 3.0, 7.0] {
            check(shifted(semitones, 44100, impulse(position, 16000)), position as f64);
        }
        for speed in [0.8, 1.25] {
            check(
                stretched(speed, 44100, impulse(position, 16000)),
                position as f64 / f64::from(speed),
            );
        }
    }
}

#[test]
fn a_panned_source_keeps_its_place_even_in_antiphase() {
    for gain in [0.3, -1.0] {
        let left = noise(1, 12000) + tone(440.0, 44100, 12000);
        let input = concatenate![Axis(0), left, &left * gain];
        for audio in [shifted(4.0, 44100, input.clone()), stretched(0.9, 44100, input.clone())] {
            let [left, right] = [0, 1].map(|side| audio.slice(s![side..=side, ..]).to_owned());
            assert!(error_db(&right, &(left * gain)) < -80.0);
            assert_near(level_db(&audio), level_db(&input), 0.3);
        }
    }
}

#[test]
fn what_is_shifted_past_the_nyquist_limit_does_not_fold_back() {
    assert!(level_db(middle(&shifted(7.0, 44100, tone(18000.0, 44100, 20000)))) < -70.0);
}

#[test]
fn no_shift_and_no_stretch_change_nothing() {
    let input = noise(2, 9000);
    assert_eq!(shifted(0.0, 44100, input.clone()), input);
    assert!(error_db(&stretched(1.0, 44100, input.clone()), &input) < -80.0);
}

#[test]
fn a_draw_that_was_edited_out_of_range_is_refused() {
    let stretch = TimeStretch::new(44100, 1.0..=1.0).unwrap();
    let mut draw = stretch.draw(0);
    draw.rate = 0.0;
    let message = stretch.apply(&draw, &mut noise(1, 9)).unwrap_err().to_string();
    assert_eq!(message, "time_stretch: rate is 0, but must be from 0.1 to 10");
}
