package transfer

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/gpu"
	"github.com/telpher-io/telpher/transfer/internal/fault"
	"github.com/telpher-io/telpher/transfer/internal/memory"
	"github.com/telpher-io/telpher/transfer/internal/ring"
	"github.com/telpher-io/telpher/transfer/internal/transport"
)

// A kernelPlan says which descriptors a kernel copies itself. It decides for a whole remote
// region at once, so that two writes to the same bytes never take different paths.
type kernelPlan struct {
	ring.Spec
	anchor *Request
	// values is the index, among the anchor's locals, of the source of the bytes that have come through the ring.
	values uint32
	// regions match the anchor's remotes.
	regions []kernelRegion
	// carried has the local areas that each path will carry.
	carried map[int]map[*memory.Area]bool
}

type kernelRegion struct {
	// mapped is the region in this process, unless proxied.
	mapped  *memory.Area
	proxied bool
	// pockets says that the region takes puts from host memory, where a kernel may leave small ones.
	pockets bool
	// probed says that its first inline descriptor has been checked.
	probed bool
}

// planKernel sets up every path, so that the proxy never has to. What it adds to the anchor's locals is left with them.
func planKernel(ctx context.Context, anchor *Request, lists *kernelLists, opts KernelOptions) (*kernelPlan, error) {
	p := &kernelPlan{anchor: anchor, regions: make([]kernelRegion, len(anchor.remotes)), carried: map[int]map[*memory.Area]bool{}}
	p.Channels, p.RingCommands, p.OneGPU = opts.Channels, opts.RingCommands, true
	if err := p.chooseDevice(opts.Device); err != nil {
		return nil, err
	}
	if !p.crowd() {
		return nil, errRegionClosed
	}
	// Paths are set up with a stand-in, since only a proxy needs the real one.
	values := p.addValues(signalBytes)

	pairs := lists.local.descriptors
	for i, remote := range lists.remote.descriptors {
		if i > 0 && pairs[i].key == pairs[i-1].key && remote.key == lists.remote.descriptors[i-1].key {
			continue
		}
		if err := p.route(ctx, anchor.locals[pairs[i].key], remote.key); err != nil {
			return nil, fmt.Errorf("descriptor %d: %w", i, err)
		}
	}
	for i, inline := range lists.inline.descriptors {
		if err := p.routeInline(ctx, inline); err != nil {
			return nil, fmt.Errorf("inline descriptor %d: %w", i, err)
		}
	}
	var valuePaths []int
	for i, region := range p.regions {
		if region.proxied {
			path, _, refusal := anchor.session.Load().route(ctx, values, anchor.remotes[i], true)
			if p.OneGPU, p.regions[i].pockets = false, refusal == nil; refusal == nil {
				valuePaths = append(valuePaths, path)
			}
		} else if !p.hold(region.mapped) {
			return nil, errNoRegion
		}
	}
	if p.listEntries(lists); !p.Direct() {
		values = p.addValues(p.ValuesBytes())
	}
	for _, path := range valuePaths {
		p.carry(path, values)
	}
	return p, p.register(ctx)
}

func (p *kernelPlan) carry(path int, local *memory.Area) {
	if p.carried[path] == nil {
		p.carried[path] = map[*memory.Area]bool{}
	}
	p.carried[path][local] = true
}

// register spares the proxy a wait for the very kernel that it serves.
func (p *kernelPlan) register(ctx context.Context) error {
	for path, locals := range p.carried {
		if registrar, ok := p.anchor.session.Load().links[path].(transport.Registrar); ok {
			if err := registrar.Register(ctx, slices.Collect(maps.Keys(locals))); err != nil {
				return err
			}
		}
	}
	return nil
}

func (p *kernelPlan) hold(area *memory.Area) bool {
	entered := area.Enter()
	if entered {
		p.anchor.locals = append(p.anchor.locals, area)
	}
	return entered
}

// addArea returns an area of the request's own, or nil if its memory is freed.
func (p *kernelPlan) addArea(d memory.Description, b memory.Backing) *memory.Area {
	area := memory.NewArea(d, b)
	if !p.hold(area) {
		return nil
	}
	// Only once it is held, since the request may have ended already.
	context.AfterFunc(p.anchor.ctx, func() { area.End() })
	return area
}

func (p *kernelPlan) addValues(size int) *memory.Area {
	p.values = uint32(len(p.anchor.locals))
	return p.addArea(memory.Description{ID: rand.Uint64(), Size: int64(size)}, memory.Backing{Bytes: make([]byte, size)})
}

// crowd has the proxy reach the GPU's local regions by copy engine alone: a grid that waits for its ring may fill the GPU.
func (p *kernelPlan) crowd() bool {
	for i, area := range p.anchor.locals {
		if area.Bytes != nil || p.address(area) == 0 {
			continue
		}
		if p.addArea(area.Description, memory.Backing{Memory: area.Memory, Crowded: true}) == nil {
			return false
		}
		locals := p.anchor.locals
		locals[i], locals[len(locals)-1] = locals[len(locals)-1], area
	}
	return true
}

func (p *kernelPlan) chooseDevice(dev *device.Device) error {
	if dev == nil {
		first := slices.IndexFunc(p.anchor.locals, func(a *memory.Area) bool { return a.Memory.Device() != nil })
		if first < 0 {
			return fault.Invalidf("no local region is a device's memory, so KernelOptions.Device has to say where the kernels run")
		}
		dev = p.anchor.locals[first].Memory.Device()
	}
	if p.Device, p.Can = dev.Info(), (*gpu.Device)(dev).Can(); !p.Can.Pointers {
		return fault.Invalidf("kernels of the device %q cannot start transfers: want cuda or host", p.Device.Name)
	}
	return nil
}

// address returns where kernels see an area, or 0 if they do not.
func (p *kernelPlan) address(area *memory.Area) uintptr {
	if area == nil {
		return 0
	}
	switch owner := area.Memory.Device(); {
	case p.Can.GoKernels && area.Bytes != nil:
		return area.Address()
	case p.Can.GoKernels || owner == nil || owner.Info().Driver != p.Device.Driver:
		return 0
	case area.Kind == memory.Pinned || owner.Info().Name == p.Device.Name:
		return area.Memory.Address()
	}
	return 0
}

// route sets up the path from a local area to a remote region. A nil area is the path of signals.
func (p *kernelPlan) route(ctx context.Context, local *memory.Area, remote uint32) error {
	path, attached, err := p.anchor.session.Load().route(ctx, local, p.anchor.remotes[remote], true)
	if err != nil {
		return err
	}
	if local != nil {
		p.carry(path, local)
	}
	region, mapped := &p.regions[remote], attached.Mapped()
	region.mapped = mapped
	switch {
	case p.address(mapped) == 0, local != nil && p.address(local) == 0:
		region.proxied = true
	case local == nil && mapped.Bytes != nil && !p.Can.GoKernels:
		region.proxied = true // across PCIe, a GPU's atomic operations are not atomic against a CPU's
	}
	// What CUDA IPC has mapped for this GPU may lie in another.
	inProcess := Path(p.anchor.endpoint.agent.transports[path].Name()) == InProcess
	p.OneGPU = p.OneGPU && inProcess && mapped.Kind == memory.Device && (local == nil || local.Kind == memory.Device)
	return nil
}

func (p *kernelPlan) routeInline(ctx context.Context, d descriptor) error {
	region, remote := &p.regions[d.key], p.anchor.remotes[d.key]
	if region.probed {
		return nil
	}
	region.probed = true
	if _, _, err := p.anchor.session.Load().route(ctx, p.anchor.locals[p.values], remote, true); err != nil {
		return err
	}
	if err := p.route(ctx, nil, d.key); err != nil {
		return err
	}
	if region.mapped != nil {
		if past := region.mapped.Address() % signalBytes; past != 0 {
			return fault.Invalidf("a signal is not aligned in memory: its region starts %d bytes past a multiple of %d", past, signalBytes)
		}
		return nil
	}
	if remote.CheckAtomic(0) != nil {
		return nil // it takes values only
	}
	// Only the peer knows whether the region is aligned, and adding nothing makes it say.
	added := make(chan error, 1)
	probe := ring.Signal{Remote: d.key, Offset: min(d.offset, remote.Size/signalBytes*signalBytes-signalBytes)}
	kernelCarrier{p.anchor}.Add(ctx, []ring.Signal{probe}, func(err error) { added <- err })
	return <-added
}

func (p *kernelPlan) listEntries(lists *kernelLists) {
	entry := func(d descriptor) ring.Entry {
		e := ring.Entry{Piece: transport.Piece{Remote: d.key, RemoteOffset: d.offset, Size: d.size}, Access: p.anchor.remotes[d.key].Access}
		if region := p.regions[d.key]; !region.proxied {
			e.Remote = p.address(region.mapped) + uintptr(d.offset)
		}
		return e
	}
	p.Pairs = make([]ring.Entry, len(lists.local.descriptors))
	for i, local := range lists.local.descriptors {
		e := entry(lists.remote.descriptors[i])
		e.Piece.Local, e.Piece.LocalOffset = local.key, local.offset
		if start := p.address(p.anchor.locals[local.key]); start != 0 && (e.Remote != 0 || p.regions[e.Piece.Remote].pockets) {
			e.Local = start + uintptr(local.offset)
		}
		p.Pairs[i] = e
	}
	for _, d := range lists.inline.descriptors {
		p.Inline = append(p.Inline, entry(d))
	}
}
