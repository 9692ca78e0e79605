// A Mosaic kernel that takes the exponential of 32 blocks of 1 MiB.
module {
  func.func @exp(%step: i32,
      %x: memref<512x512xf32, #tpu.memory_space<vmem>>,
      %y: memref<512x512xf32, #tpu.memory_space<vmem>>) attributes {
      iteration_bounds = array<i64: 32>, scalar_prefetch = 0 : i64, scratch_operands = 0 : i64,
      window_params = [{transform_indices = @rows, window_bounds = array<i64: 512, 512>},
                       {transform_indices = @rows, window_bounds = array<i64: 512, 512>}]} {
    %c0 = arith.constant 0 : index
    %0 = vector.load %x[%c0, %c0] : memref<512x512xf32, #tpu.memory_space<vmem>>, vector<512x512xf32>
    %1 = math.exp %0 : vector<512x512xf32>
    tpu.vector_store %y[%c0, %c0], %1 : memref<512x512xf32, #tpu.memory_space<vmem>>, vector<512x512xf32>,
    return
  }
  func.func @rows(%step: i32) -> (i32, i32) {
    %c0 = arith.constant 0 : i32
    return %step, %c0 : i32, i32
  }
}
