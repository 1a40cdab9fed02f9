// Agentjob lets a model fix a repository. The work is done on a copy, the key stays
// outside, and what comes back is a patch and a signed record.
//
//	MODEL_API_KEY=... go run ./examples/agentjob -checkout DIR -mirror HOST -api HOST -model NAME -out DIR
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"os"
	"path/filepath"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/audit"
	"github.com/sandbox/sandbox/auto"
	"github.com/sandbox/sandbox/egress"
	"github.com/sandbox/sandbox/workspace"
)

// agentScript installs the project's dependencies, has the model rewrite main.py, and runs the tests.
const agentScript = `
import json, os, pathlib, subprocess, sys, urllib.request

mirror, api, model = sys.argv[1:]
subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--disable-pip-version-check",
    "--root-user-action=ignore", "--target=/tmp/deps", f"--index-url=https://{mirror}/simple",
    "-r", "requirements.txt"], check=True)
source = pathlib.Path("main.py")
prompt: str = "Fix this file, and answer with nothing else:\n" + source.read_text()
request = urllib.request.Request(
    f"https://{api}/v1/messages",
    json.dumps({"model": model, "max_tokens": 4096, "messages": [{"role": "user", "content": prompt}]}).encode(),
    {"X-Api-Key": os.environ["MODEL_API_KEY"], "Anthropic-Version": "2023-06-01", "Content-Type": "application/json"},
)
source.write_text(json.load(urllib.request.urlopen(request))["content"][0]["text"])
sys.exit(subprocess.run([sys.executable, "-B", "-m", "unittest"], env={"PYTHONPATH": "/tmp/deps"}).returncode)
`

// A job holds the command's flags.
type job struct{ image, checkout, mirror, api, model, out string }

func main() {
	var j job
	flag.StringVar(&j.image, "image", "host", "an image that has Python and pip")
	flag.StringVar(&j.checkout, "checkout", ".", "a project with main.py, requirements.txt and tests")
	flag.StringVar(&j.mirror, "mirror", "", "the package index's host name")
	flag.StringVar(&j.api, "api", "", "the model API's host name")
	flag.StringVar(&j.model, "model", "", "the model to ask")
	flag.StringVar(&j.out, "out", ".", "where to write changes.patch and audit.jsonl")
	flag.Parse()
	cfg := sandbox.Config{Providers: auto.Providers()}
	if err := j.run(context.Background(), cfg, j.policy(), os.Stdout); err != nil {
		log.Fatal(err)
	}
}

// policy allows the package index and one endpoint of the model's API, and keeps the key outside the sandbox.
func (j job) policy() egress.Policy {
	return egress.Policy{
		Allow:     []string{j.mirror, "POST " + j.api + "/v1/messages"},
		Secrets:   []egress.Secret{{Name: "MODEL_API_KEY", Source: egress.Env("MODEL_API_KEY"), For: []string{j.api}}},
		MaxTokens: 100_000,
	}
}

// run does the job in a new sandbox.
func (j job) run(ctx context.Context, cfg sandbox.Config, policy egress.Policy, out io.Writer) error {
	m, err := sandbox.Open(ctx, cfg)
	if err != nil {
		return err
	}
	defer m.Close()
	sb, err := m.Create(ctx, sandbox.Spec{Image: j.image, Dir: sandbox.WorkspaceDir, Egress: policy})
	if err != nil {
		return err
	}
	// Each step runs even if an earlier one fails: the record is wanted most when the work has failed.
	workErr := j.work(ctx, sb, out)
	closeErr := sb.Close()
	recordErr := j.keepRecord(ctx, m, sb.Info().Log, out)
	return errors.Join(workErr, closeErr, recordErr)
}

// work copies the checkout into sb, runs the script there, and writes the changes to changes.patch.
func (j job) work(ctx context.Context, sb sandbox.Sandbox, out io.Writer) error {
	copied, err := sb.MountWorkspace(ctx, j.checkout, workspace.Options{})
	if err != nil {
		return err
	}
	for _, left := range copied.LeftOut() {
		fmt.Fprintf(out, "left out %q: %s\n", left.Path, left.Reason)
	}
	result, err := sb.Exec(ctx, sandbox.Cmd{
		Args:    []string{"python3", "-c", agentScript, j.mirror, j.api, j.model},
		Timeout: 10 * time.Minute,
	})
	if err != nil {
		return err
	}
	if result.ExitCode != 0 {
		return fmt.Errorf("the agent or the tests failed: %q", result.Stderr)
	}
	changes, err := sb.Changes(ctx)
	if err != nil {
		return err
	}
	var patch bytes.Buffer
	if err := changes.WritePatch(ctx, &patch, workspace.Review{}); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(j.out, "changes.patch"), patch.Bytes(), 0o644)
}

// keepRecord exports the audit log id to audit.jsonl, verifies the export, and prints the report.
func (j job) keepRecord(ctx context.Context, m *sandbox.Manager, id string, out io.Writer) error {
	logs, err := m.Audit()
	if err != nil {
		return err
	}
	var bundle bytes.Buffer
	if err := logs.Export(ctx, id, &bundle); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(j.out, "audit.jsonl"), bundle.Bytes(), 0o644); err != nil {
		return err
	}
	// From here on, only the bundle and the public key are needed.
	keys, err := audit.ParseKeys(logs.PublicKey())
	if err != nil {
		return err
	}
	report, err := audit.Verify(&bundle, audit.Trust{Keys: keys})
	if err != nil {
		return err
	}
	fmt.Fprint(out, report)
	return nil
}
