// Written by studykit. Each value admits honest kernels; a flagged result never widens it.
// "Abs float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint16"; observed 1.54e-05, flagged
const auto kTolerance0 = QDQTolerance(2e-05f);
// "Abs float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint8"; observed 0.00388, flagged
const auto kTolerance1 = QDQTolerance(0.004f);
// "Add float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint16"; observed 1.53e-05, flagged
const auto kTolerance2 = QDQTolerance(2e-05f);
// "Add float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint8"; observed 0.00392, flagged
const auto kTolerance3 = QDQTolerance(0.004f);
// "AveragePool float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint16, K <= 9"; observed 3.05e-05, flagged
const auto kTolerance4 = QDQTolerance(2e-05f);
// "AveragePool float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint16, K <= 49"; observed 4.93e-06, flagged
const auto kTolerance5 = QDQTolerance(2e-05f);
// "AveragePool float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint8, K <= 9"; observed 0.00392, flagged
const auto kTolerance6 = QDQTolerance(0.004f);
// "AveragePool float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint8, K <= 49"; observed 0.00293, flagged
const auto kTolerance7 = QDQTolerance(0.004f);
// "Ceil float32 on qnn, float32 inside: uniform(-8, 8), QDQ uint16"; observed 6.36e-08, flagged
const auto kTolerance8 = QDQTolerance(2e-05f);
// "Ceil float32 on qnn, float32 inside: uniform(-8, 8), QDQ uint8"; observed 0.0667, flagged
const auto kTolerance9 = QDQTolerance(0.004f);
// "Conv float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint16, K <= 72"; observed 0.00195, flagged
const auto kTolerance10 = QDQTolerance(2e-05f);
// "Conv float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint16, K <= 576"; observed 0.00211, flagged
const auto kTolerance11 = QDQTolerance(2e-05f);
// "Conv float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint8, K <= 72"; observed 0.00392, flagged
const auto kTolerance12 = QDQTolerance(0.004f);
// "Conv float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint8, K <= 576"; observed 0.00392, flagged
const auto kTolerance13 = QDQTolerance(0.004f);
// "Cos float32 on qnn, float32 inside: uniform(-3.14, 3.14), QDQ uint16"; observed 9.16e-05, flagged
const auto kTolerance14 = QDQTolerance(2e-05f);
// "Cos float32 on qnn, float32 inside: uniform(-3.14, 3.14), QDQ uint8"; observed 0.00351, flagged
const auto kTolerance15 = QDQTolerance(0.004f);
// "Exp float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint16"; observed 0.000107, flagged
const auto kTolerance16 = QDQTolerance(2e-05f);
// "Exp float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint8"; observed 0.00339, flagged
const auto kTolerance17 = QDQTolerance(0.004f);
// "MatMul float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint16, K <= 16"; observed 0.00192, flagged
const auto kTolerance18 = QDQTolerance(0.0015f);
// "MatMul float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint16, K <= 256"; observed 0.00193, flagged
const auto kTolerance19 = QDQTolerance(0.0015f);
// "MatMul float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint8, K <= 16"; observed 0.00392, flagged
const auto kTolerance20 = QDQTolerance(0.004f);
// "MatMul float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint8, K <= 256"; observed 0.00392, flagged
const auto kTolerance21 = QDQTolerance(0.004f);
// "Mul float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint16"; observed 1.53e-05, flagged
const auto kTolerance22 = QDQTolerance(2e-05f);
// "Mul float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint8"; observed 0.00392, flagged
const auto kTolerance23 = QDQTolerance(0.004f);
// "ReduceMean float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint16, K <= 16"; observed 1.53e-05, flagged
const auto kTolerance24 = QDQTolerance(2e-05f);
// "ReduceMean float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint16, K <= 256"; observed 1.53e-05, flagged
const auto kTolerance25 = QDQTolerance(2e-05f);
// "ReduceMean float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint8, K <= 16"; observed 0.00174, flagged
const auto kTolerance26 = QDQTolerance(0.004f);
// "ReduceMean float32 on qnn, float32 inside: uniform(-1, 1), QDQ uint8, K <= 256"; observed 0.00392, flagged
const auto kTolerance27 = QDQTolerance(0.004f);
// "Relu float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint16"; observed 1.54e-05, flagged
const auto kTolerance28 = QDQTolerance(2e-05f);
// "Relu float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint8"; observed 0.000491, flagged
const auto kTolerance29 = QDQTolerance(0.004f);
// "Sigmoid float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint16"; observed 6.74e-05, flagged
const auto kTolerance30 = QDQTolerance(2e-05f);
// "Sigmoid float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint8"; observed 0.00316, flagged
const auto kTolerance31 = QDQTolerance(0.004f);
// "Softmax float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint16, K <= 16"; observed 0.000957, flagged
const auto kTolerance32 = QDQTolerance(2e-05f);
// "Softmax float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint16, K <= 256"; observed 0.00116, flagged
const auto kTolerance33 = QDQTolerance(2e-05f);
// "Softmax float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint8, K <= 16"; observed 0.00392, flagged
const auto kTolerance34 = QDQTolerance(0.004f);
// "Softmax float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint8, K <= 256"; observed 0.0745, flagged
const auto kTolerance35 = QDQTolerance(0.004f);
// "Sqrt float32 on qnn, float32 inside: uniform(0.5, 2), QDQ uint16"; observed 0.00133, flagged
const auto kTolerance36 = QDQTolerance(2e-05f);
// "Sqrt float32 on qnn, float32 inside: uniform(0.5, 2), QDQ uint8"; observed 0.00336, flagged
const auto kTolerance37 = QDQTolerance(0.004f);
// "Sub float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint16"; observed 1.53e-05, flagged
const auto kTolerance38 = QDQTolerance(2e-05f);
// "Sub float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint8"; observed 0.00333, flagged
const auto kTolerance39 = QDQTolerance(0.004f);
// "Tanh float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint16"; observed 5.42e-05, flagged
const auto kTolerance40 = QDQTolerance(2e-05f);
// "Tanh float32 on qnn, float32 inside: uniform(-4, 4), QDQ uint8"; observed 0.00176, flagged
const auto kTolerance41 = QDQTolerance(0.004f);
