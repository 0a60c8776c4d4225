package arena

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

const maxNodes = 1024

type nodeMask [maxNodes / 64]uint64

// allowedNodes lists the NUMA nodes that this process may take memory from.
// Containers often forbid asking, and then everything counts as node 0.
func allowedNodes() []int {
	const memsAllowed = 4 // MPOL_F_MEMS_ALLOWED
	var mask nodeMask
	_, _, _ = unix.Syscall6(unix.SYS_GET_MEMPOLICY, 0, uintptr(unsafe.Pointer(&mask)), maxNodes, 0, memsAllowed, 0)
	var nodes []int
	for node := range maxNodes {
		if mask[node/64]>>(node%64)&1 != 0 {
			nodes = append(nodes, node)
		}
	}
	if nodes == nil {
		return []int{0}
	}
	return nodes
}

// preferNode asks for the pages of a segment to come from one node, whichever
// process touches them first. A refusal costs only speed.
func preferNode(data []byte, node int) {
	const preferred = 1 // MPOL_PREFERRED
	var mask nodeMask
	mask[node/64] = 1 << (node % 64)
	_, _, _ = unix.Syscall6(unix.SYS_MBIND, uintptr(unsafe.Pointer(&data[0])), uintptr(len(data)), preferred, uintptr(unsafe.Pointer(&mask)), maxNodes, 0)
}
