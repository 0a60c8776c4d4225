#include "textflag.h"

// Multiplies both halves of each lane of sum forward, and adds the data that lies there.
#define STEP(sum, spare, offset) \
	VPCLMULQDQ $0x00, Z8, sum, spare \
	VPCLMULQDQ $0x11, Z8, sum, sum   \
	VPTERNLOGD $0x96, offset(SI), spare, sum

// func fold(into *[256]byte, data *byte, strides int, start uint32, multipliers *[2]uint64)
TEXT ·fold(SB), NOSPLIT, $0-40
	MOVQ into+0(FP), DI
	MOVQ data+8(FP), SI
	MOVQ strides+16(FP), CX
	MOVL start+24(FP), AX
	MOVQ multipliers+32(FP), DX

	VBROADCASTI32X4 (DX), Z8
	VMOVD           AX, X4
	VPXORD          0(SI), Z4, Z0
	VMOVDQU64       64(SI), Z1
	VMOVDQU64       128(SI), Z2
	VMOVDQU64       192(SI), Z3
	JMP             next

stride:
	ADDQ $256, SI
	STEP(Z0, Z4, 0)
	STEP(Z1, Z5, 64)
	STEP(Z2, Z6, 128)
	STEP(Z3, Z7, 192)

next:
	DECQ CX
	JNZ  stride

	VMOVDQU64 Z0, 0(DI)
	VMOVDQU64 Z1, 64(DI)
	VMOVDQU64 Z2, 128(DI)
	VMOVDQU64 Z3, 192(DI)
	VZEROUPPER
	RET
