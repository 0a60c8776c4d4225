#include "textflag.h"

// The remainder so far is in Z0 to Z3, and the next stride in Z4 to Z7.

#define LOAD \
	VMOVDQU64 0(SI), Z4   \
	VMOVDQU64 64(SI), Z5  \
	VMOVDQU64 128(SI), Z6 \
	VMOVDQU64 192(SI), Z7 \
	ADDQ      $256, SI

#define STREAM \
	VMOVNTDQ Z4, 0(BX)   \
	VMOVNTDQ Z5, 64(BX)  \
	VMOVNTDQ Z6, 128(BX) \
	VMOVNTDQ Z7, 192(BX) \
	ADDQ     $256, BX

#define BEGIN \
	VBROADCASTI32X4 (DX), Z8   \
	VMOVD           AX, X0     \
	VPXORD          Z4, Z0, Z0 \
	VMOVDQA64       Z5, Z1     \
	VMOVDQA64       Z6, Z2     \
	VMOVDQA64       Z7, Z3

// STEP multiplies both halves of each lane of sum one stride forward, and adds the data that lies there.
#define STEP(sum, data) \
	VPCLMULQDQ $0x00, Z8, sum, Z9  \
	VPCLMULQDQ $0x11, Z8, sum, sum \
	VPTERNLOGD $0x96, data, Z9, sum

#define FOLD \
	STEP(Z0, Z4) \
	STEP(Z1, Z5) \
	STEP(Z2, Z6) \
	STEP(Z3, Z7)

#define END \
	VMOVDQU64 Z0, 0(DI)   \
	VMOVDQU64 Z1, 64(DI)  \
	VMOVDQU64 Z2, 128(DI) \
	VMOVDQU64 Z3, 192(DI) \
	VZEROUPPER

// func fold(into *[256]byte, data *byte, strides int, start uint32, multipliers *[2]uint64, copyTo *byte)
TEXT ·fold(SB), NOSPLIT, $0-48
	MOVQ into+0(FP), DI
	MOVQ data+8(FP), SI
	MOVQ strides+16(FP), CX
	MOVL start+24(FP), AX
	MOVQ multipliers+32(FP), DX
	MOVQ copyTo+40(FP), BX
	LOAD
	BEGIN
	JMP  loaded

stride:
	LOAD
	FOLD

loaded:
	TESTQ BX, BX
	JZ    copied
	STREAM

copied:
	DECQ CX
	JNZ  stride

	// Streaming stores are not ordered with the stores that will announce them.
	SFENCE
	END
	RET
