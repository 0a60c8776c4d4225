//go:build !race

package ucx

func afterReceiving() {}
func beforeSending()  {}
