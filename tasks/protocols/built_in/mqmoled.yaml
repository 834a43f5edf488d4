# T2 and T2* from two trains. Timings: XMUcwk/Code-for-SL-MOLED; not confirmed as those of Ma et al. 2022.
fov_mm: 220
slice_mm: 4
matrix: [128, 126]
pulses:
  - {time_ms: 0, flip_deg: 30, echo: [17, 47]}
  - {time_ms: 10.086, flip_deg: 30, echo: [-5, 16]}
  - {time_ms: 20.172, flip_deg: 30, echo: [6, -16]}
  - {time_ms: 30.258, flip_deg: 30, echo: [-16, -48]}
refocusing:
  - {time_ms: 38.759}
trains:
  - {centre_ms: 63.58, line_ms: 0.3202}
  - {centre_ms: 105.78, line_ms: 0.3202, reversed_blips: true}
