// Modelapi has code in a sandbox call a model's API with a key that never enters the sandbox.
//
//	MODEL_API_KEY=... go run ./examples/modelapi -host api.example.com -model NAME
package main

import (
	"context"
	"flag"
	"io"
	"log"
	"os"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
	"github.com/sandbox/sandbox/egress"
)

// agentScript is ordinary code, which does not know that there is a gateway.
const agentScript = `
import json, os, sys, urllib.request

host, model = sys.argv[1:]
key: str = os.environ["MODEL_API_KEY"]
print("my key is", key)
body = {"model": model, "stream": True, "messages": [{"role": "user", "content": "Say hello."}]}
request = urllib.request.Request(
    f"https://{host}/v1/chat/completions",
    json.dumps(body).encode(),
    {"Authorization": f"Bearer {key}", "Content-Type": "application/json"},
)
for line in urllib.request.urlopen(request):
    print(line.decode(), end="", flush=True)
`

func main() {
	host := flag.String("host", "", "the API's host name")
	model := flag.String("model", "", "the model to ask")
	flag.Parse()
	cfg := sandbox.Config{Providers: auto.Providers()}
	if err := run(context.Background(), cfg, policy(*host), *model, os.Stdout); err != nil {
		log.Fatal(err)
	}
}

// policy allows one host, and lets the key be used for one endpoint of that host.
func policy(host string) egress.Policy {
	return egress.Policy{
		Allow: []string{host},
		Secrets: []egress.Secret{{
			Name: "MODEL_API_KEY", Source: egress.Env("MODEL_API_KEY"), For: []string{"POST " + host + "/v1/chat/completions"},
		}},
	}
}

func run(ctx context.Context, cfg sandbox.Config, policy egress.Policy, model string, out io.Writer) error {
	m, err := sandbox.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer m.Close()
	sb, err := m.Create(ctx, sandbox.Spec{Image: "host", Egress: policy})
	if err != nil {
		return err
	}
	defer sb.Close()
	_, err = sb.Exec(ctx, sandbox.Cmd{
		Args:    []string{"python3", "-c", agentScript, policy.Allow[0], model},
		Stdout:  out,
		Stderr:  out,
		Timeout: 5 * time.Minute,
	})
	return err
}
