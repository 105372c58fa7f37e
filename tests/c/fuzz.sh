#!/usr/bin/env bash
# Fuzzes the flag parser and an op's validation under ASan and UBSan, for SECONDS each. Needs clang.
set -euo pipefail
seconds=$1 build=build/fuzz
cmake -S tests/c -B $build -G Ninja -DCMAKE_C_COMPILER=clang -DCMAKE_BUILD_TYPE=MinSizeRel \
  -DSANITIZERS=address,undefined,fuzzer-no-link
cmake --build $build --target fuzz_flags fuzz_op

mkdir -p $build/flags $build/op
echo "--gemm-opt=true --graph-opt --layout-matmul=0" >$build/flags/seed
# A name, two digits that choose the layout tags (2: none; 3, 4, 5: kn4, k4m4, kn16), and the spec.
seed() { printf '%s%s%s' "$2" "$(printf '%094d' 0 | tr 0 1)" "$3" >"$build/op/$1"; }
seed right 32 v1,k=5,n=19,precision=f32,bias,residual,activation=gelu
seed left 24 v1,k=5,n=19,precision=f32,stack=2x3,transposed,residual
seed lossy 52 v1,k=5,n=19,precision=f32-fast,bias,activation=relu
seed half 52 v1,k=5,n=19,precision=bf16,stack=3
seed bytes 52 v3,op=matmul,k=5,n=19,precision=int8,bias
seed shorts 52 v3,op=matmul,k=5,n=19,precision=int16,stack=2,transposed
seed sizeless 32 v2,precision=f32,bias,residual
attention=v3,op=attention,heads=2,kv-heads=1,size=3,value-size=3
seed merged 22 $attention,q=blw:0:0:3,k=blw:0:6:3,v=blw:0:9:3,out=blw,scale=3f000000,softmax=plain
seed masked 22 $attention,q=lbw:0:0:3,k=bhld:1,v=bhld:1,out=bhld,scale=3f000000,\
steps=bias+keep:ff800000:zeroes+causal-end:ff7fffff:adds+cap:40000000,softmax=nan-to-zero
seed norm 22 v3,op=norm,size=5,epsilon=3727c5ac,centered,residual,scale,bias
seed gate 22 v3,op=gate,size=3,swapped,activation=silu
seed rotary 22 v3,op=rotary,heads=2,size=5,rotated=4,x=blw:0:1:5,interleaved
for target in flags op; do
  $build/fuzz_$target -seed=1 -max_total_time="$seconds" -max_len=400 -artifact_prefix=$build/ \
    -verbosity=0 -print_final_stats=1 $build/$target
done
