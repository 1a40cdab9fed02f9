// Probe prints what the provider can do with the credentials that it finds.
package main

import (
	"context"
	"fmt"

	"github.com/sandbox/sandbox/kubernetes"
	"github.com/sandbox/sandbox/provider"
)

func main() {
	caps, err := kubernetes.New(kubernetes.Options{AgentImage: "agent"}).Probe(context.Background(), provider.Dirs{})
	fmt.Println(caps.Persistence, err)
}
