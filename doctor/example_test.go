package doctor_test

import (
	"context"
	"fmt"
	"log"

	"github.com/telpher-io/telpher/doctor"
	"github.com/telpher-io/telpher/kvcache"
)

func ExampleRun() {
	report, err := doctor.Run(context.Background(), doctor.Options{Cache: kvcache.Options{RAMBytes: 1 << 50}})
	if err != nil {
		log.Fatal(err)
	}
	first := report.Failed()[0]
	fmt.Println(first.Name+":", first.Remedy)
	// Output: memory: Give a smaller --ram, or raise the memory limit of the container or service.
}
