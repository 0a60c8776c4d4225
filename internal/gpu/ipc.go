package gpu

// IPC names a range of GPU memory to the host's other processes.
type IPC struct {
	// Handle names the whole allocation, and Offset is the range's place in it.
	Handle [64]byte
	Offset int64
	// GPU is a PCI address, padded with zeros, since processes number their GPUs differently.
	GPU [16]byte
}

// A SharingDevice shares its Local memory with the host's other processes.
type SharingDevice interface {
	ExportIPC(m Memory) (IPC, error)
	OpenIPC(ipc IPC, size int64) (Region, error)
}

// ExportIPC names the memory, or says why it cannot be shared.
func (m Memory) ExportIPC() (IPC, error) {
	if !m.live() {
		return IPC{}, m.whyDead()
	}
	d := m.of.device
	native, shares := d.native.(SharingDevice)
	if !shares || m.Kind() != Local {
		return IPC{}, Invalidf("CUDA IPC shares only a GPU's own memory, and this is %s memory of %s", m.Kind(), d.info.Name)
	}
	if err := d.enter(); err != nil {
		return IPC{}, err
	}
	defer d.life.leave()
	return native.ExportIPC(m)
}

// OpenIPC maps size bytes of another process's memory. Its Free may wait for running kernels.
func (d *Device) OpenIPC(ipc IPC, size int64) (Memory, error) {
	return d.newMemory("open another process's", size, func() (Region, error) {
		native, shares := d.native.(SharingDevice)
		if !shares {
			return Region{}, Invalidf("not a CUDA device")
		}
		return native.OpenIPC(ipc, size)
	})
}
