// Package gpu is what lies under package device: the interfaces that a driver implements, and the checks of arguments
// and lifetimes that all drivers share. The drivers are in its subpackages.
//
// Each of device's Device, Memory, Queue, Event, Module and Kernel is defined as its namesake here. So Telpher's own
// packages reach what users are not offered by a conversion, such as gpu.Memory(m).Whole() or (*gpu.Device)(d).Can().
//
// A new driver implements the interfaces in driver.go, states its [Capabilities], and is listed in device/drivers.go.
// Other code asks those capabilities, never the driver's name.
package gpu
