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
seed() { printf '%s%s%s' "$2" "$(printf '%0110d' 0 | tr 0 1)" "$3" >"$build/op/$1"; }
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
seed rounded 22 v4${attention#v3},q=blw:0:0:3,k=blw:0:6:3,v=blw:0:9:3,out=blw,scale=3f000000,\
steps=causal:ff800000:opposite:shift=-3,softmax=plain,precision=int8
seed norm 22 v3,op=norm,size=5,epsilon=3727c5ac,centered,residual,scale,bias
seed gate 22 v3,op=gate,size=3,swapped,activation=silu
seed chain 22 v3,op=chain,panel=4,widths=5x19x3,precisions=0x5,biases=1x0,activations=1x0
seed rotary 22 v3,op=rotary,heads=2,size=5,rotated=4,x=blw:0:1:5,interleaved
# In these the first and third inputs are 1 x 10 x 10 x 16: a byte of 140 + n stands for the size n.
shape=$'4\x8d\x96\x96\x9c1'
image() { printf '%s' 221 "$shape" 111111 "$shape" "$(printf '%091d' 0 | tr 0 1)" "$2" >"$build/op/$1"; }
conv() { image "$1" "v4,op=conv,size=$2,strides=$3,dilations=$4,padding=$5,channels=$6,$7"; }
conv winograd 3x3 1x1 1x1 1x1x1x1 16 filters=16,groups=1,precision=f32,residual,activation=relu6
conv direct 2x5 2x1 1x2 same-lower 16 filters=6,groups=2,precision=f32,writes-channels-first
conv depthwise 3x3 2x2 1x1 same-upper 16 filters=32,groups=16,precision=f32
conv product 1x1 2x2 1x1 0x0x0x0 16 filters=5,groups=1,precision=int8,activation=leaky-relu,slope=3e000000
conv stored 3x3 1x1 2x1 1x1x1x1 16 filters=20,groups=2,precision=int8,form=winograd4
conv taps 2x3 2x1 1x2 same-upper 16 filters=70,groups=1,precision=int16,form=direct
conv parts 1x3 1x1 1x1 0x1x0x1 32 filters=20,groups=1,precision=f32,parts=16x16
image transposed v4,op=conv,size=3x4,strides=2x3,dilations=1x2,padding=1x0x1x2,channels=16,filters=6,\
groups=2,precision=f32,writes-channels-first,activation=silu,transposed,output-padding=1x0
image pool v3,op=pool,mode=average,size=3x2,strides=2x2,dilations=1x2,padding=1x0x1x1,ceil,counts-padding
image whole v4,op=pool,mode=max,size=3x3,strides=2x2,dilations=1x1,padding=0x0x0x0,whole-windows
image global v3,op=pool,mode=max,global
image resize v3,op=resize,mode=linear-corners,scales=2x3
image resample v4,op=resample,axes=2,mode=round_prefer_ceil,mapping=pytorch_half_pixel
image scaled v4,op=resample,axes=2,mode=linear,mapping=align_corners,scaled
image moments v4,op=moments,channels=16,groups=4
image formula v4,op=formula,operands=3,steps=sub:0:2+sin:3+prelu:4:1+leaky-relu:3:3e000000+div:5:6
# x is 10 x 10 x 16, and the weights are flat. The refusals lead the fuzzer to their lengths.
recurrent() { printf '%s' 221 $'3\x96\x96\x9c11' 111111 111111 "$(printf '%091d' 0 | tr 0 1)" \
  "v4,op=recurrent,cell=$1,direction=$2,features=16,units=$3" >"$build/op/$1"; }
recurrent lstm bidirectional 4,input-precision=f32,recurrent-precision=int8
recurrent gru reverse 3,input-precision=bf16,recurrent-precision=f32,bias,lengths,initial-h
recurrent gru-linear forward 16,input-precision=f32,recurrent-precision=f32,initial-h,keras,last,mask=zeros
# Two tokens of three heads of 4, a cache of 6, and then 5 and 6 for the lengths.
cached() { printf '%s' 221 $'3\x8d\x8e\x9811' $'4\x8d\x8d\x92\x901' $'4\x8d\x8d\x92\x901' \
  $'3\x8d\x8d\x8d1\x91' $'3\x8d\x8d\x8d1\x92' $'2\x96\x8e111' $'2\x96\x8e111' \
  $'2\x8d\x8e111' "$(printf '%061d' 0 | tr 0 1)" \
  "v4,op=cached-attention,heads=1,kv-heads=1,size=4,scale=3f000000,$2" >"$build/op/$1"; }
cached decoder cap=00000000,window=0,packed,past,rotary,precision=f32
cached positioned cap=00000000,window=0,packed,past,rotary,interleaved,positioned=4,precision=f32
cached window cap=40000000,window=3,packed,past,precision=int8
for target in flags op; do
  $build/fuzz_$target -seed=1 -max_total_time="$seconds" -max_len=400 -artifact_prefix=$build/ \
    -verbosity=0 -print_final_stats=1 $build/$target
done
