package doctor

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/telpher-io/telpher/device"
	"github.com/telpher-io/telpher/internal/units"
)

const busBytes, busRounds = 64 << 20, 5

func (e *examination) checkDevices() {
	var chosen []device.Info
	if !e.check("driver", func(context.Context) (c Check) { chosen, c = e.chooseDevices(); return c }) {
		return
	}
	e.check("numa", func(context.Context) Check { return e.checkNodes(chosen) })
	for _, info := range chosen {
		e.check("bus "+info.Name, func(ctx context.Context) Check { return e.checkBus(ctx, info) })
	}
}

func (e *examination) chooseDevices() (chosen []device.Info, _ Check) {
	const remedy = "Install NVIDIA's driver, and see that nvidia-smi works here. A container needs to be given the GPUs, and CUDA_VISIBLE_DEVICES may hide them."
	found, unavailable := e.host.devices()
	var reasons, names []string
	for _, u := range unavailable {
		reasons = append(reasons, u.Driver+": "+u.Reason)
	}
	if len(e.Devices) == 0 {
		// OpenCL may offer the same cards again, or the CPU.
		chosen = slices.DeleteFunc(slices.Clone(found), func(info device.Info) bool { return info.Driver != "cuda" })
	}
	for _, name := range e.Devices {
		at := slices.IndexFunc(found, func(info device.Info) bool { return info.Name == name || info.Driver == name })
		if at < 0 {
			return nil, fail("Name one that `telpher devices` lists. "+remedy, "there is no device %q. %s", name, strings.Join(reasons, "; "))
		}
		chosen = append(chosen, found[at])
	}
	for _, info := range chosen {
		names = append(names, fmt.Sprintf("%s (%s, %s)", info.Name, info.Model, units.Size(info.MemoryBytes)))
	}
	if len(chosen) > 0 {
		return chosen, pass("%s", strings.Join(names, ", "))
	} else if cards := e.host.nvidiaCards(); cards > 0 {
		return nil, fail(remedy+" Only engines need one: for a server's own container, give --device host.", "NVIDIA GPUs on the bus: %d, and none can be used. %s", cards, strings.Join(reasons, "; "))
	}
	return nil, pass("this host has no NVIDIA GPU, and a server needs none")
}

func (h host) nvidiaCards() (count int) {
	const nvidia, displayClass = "0x10de", "0x03"
	slots, _ := fs.Glob(h.root, "sys/bus/pci/devices/*") // The pattern is sound.
	for _, slot := range slots {
		if h.read(slot+"/vendor") == nvidia && strings.HasPrefix(h.read(slot+"/class"), displayClass) {
			count++
		}
	}
	return count
}

func (e *examination) checkNodes(devices []device.Info) Check {
	online, allowed := e.host.read("sys/devices/system/node/has_memory"), e.host.field("proc/self/status", "Mems_allowed_list")
	if online == "" || allowed == "" {
		return pass("the kernel tells of no NUMA nodes")
	}
	for _, info := range devices {
		if inList(online, info.NUMANode) && !inList(allowed, info.NUMANode) {
			return fail("Add that node to the cpuset.mems of the server's container or service, or its loads cross between sockets.",
				"%s is on node %d, and this process gets memory only from %s", info.Name, info.NUMANode, allowed)
		}
	}
	return pass("the RAM tier can use nodes %s, of %s", allowed, online)
}

// inList reads a list such as 0-3,8.
func inList(list string, number int) bool {
	return slices.ContainsFunc(strings.Split(list, ","), func(span string) bool {
		ends := strings.Split(span, "-")
		first, _ := strconv.Atoi(ends[0])
		last, _ := strconv.Atoi(ends[len(ends)-1])
		return first <= number && number <= last
	})
}

func (e *examination) checkBus(ctx context.Context, info device.Info) Check {
	least := e.host.leastBusRates[info.Driver]
	store, load, err := measureBus(ctx, info.Name)
	if err != nil {
		return fail("See that nvidia-smi shows the card as sound, with 1 GiB free and not in an exclusive mode.", "%v", err)
	}
	detail := fmt.Sprintf("%.1f GB/s from the device, and %.1f to it", store, load)
	if min(store, load) < least {
		return fail("Repeat this while the GPU is idle. Then compare the link's width and generation with their maximum in `nvidia-smi -q`.", "%s: under %v", detail, least)
	}
	return pass("%s", detail)
}

// measureBus returns the best rates of some copies between the device and page-locked memory.
func measureBus(ctx context.Context, name string) (store, load float64, err error) {
	dev, err := device.Open(name)
	if err != nil {
		return 0, 0, err
	}
	defer func() { err = errors.Join(err, dev.Close()) }()
	local, localErr := dev.Alloc(device.Local, busBytes)
	pinned, pinnedErr := dev.Alloc(device.Pinned, busBytes)
	queue, queueErr := dev.NewQueue(device.QueueOptions{})
	err = errors.Join(localErr, pinnedErr, queueErr)
	rate := func(dst, src device.Memory) (best float64) {
		for i := 0; i < busRounds && err == nil; i++ {
			began := time.Now()
			if err = queue.Copy(dst, src); err == nil {
				err = queue.Sync(ctx)
			}
			best = max(best, gigabytesPerSecond(busBytes, time.Since(began)))
		}
		return best
	}
	load = rate(local, pinned)
	store = rate(pinned, local)
	return store, load, err
}
