// Package tasks is an example. It prepares a repository once, and has an agent of eino's do tasks on several commits.
package tasks

import (
	"context"
	"fmt"
	"io"

	"github.com/cloudwego/eino/adk"
	"github.com/cloudwego/eino/components/model"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/adapters/eino"
	"github.com/sandbox/sandbox/snapshot"
	"github.com/sandbox/sandbox/tools"
	"github.com/sandbox/sandbox/workspace"
)

// Prepare runs a checkout's set-up script, and returns a snapshot that has what the script has installed.
func Prepare(ctx context.Context, m *sandbox.Manager, checkout, setUp string) (snapshot.ID, error) {
	sb, err := m.Create(ctx, sandbox.Spec{Dir: sandbox.WorkspaceDir})
	if err != nil {
		return "", err
	}
	defer sb.Close()
	if _, err := sb.MountWorkspace(ctx, checkout, workspace.Options{}); err != nil {
		return "", err
	}
	result, err := sb.Shell(sandbox.ShellOptions{}).Run(ctx, sandbox.Script{Text: setUp})
	if err != nil {
		return "", err
	}
	if result.ExitCode != 0 {
		return "", fmt.Errorf("the set-up failed: %q", result.Stderr)
	}
	return sb.Snapshot(ctx, sandbox.SnapshotOptions{})
}

// A Task is a request to a model, about a checkout at some commit.
type Task struct {
	Model             model.BaseChatModel
	Checkout, Request string
}

// Do runs the task in a sandbox of its own, and writes the agent's work, without the set-up, as a patch.
func (t Task) Do(ctx context.Context, m *sandbox.Manager, prepared snapshot.ID, patch io.Writer) error {
	sb, err := m.Create(ctx, sandbox.Spec{From: prepared, Dir: sandbox.WorkspaceDir})
	if err != nil {
		return err
	}
	set := tools.New(sb, tools.Options{})
	defer func() { set.Sandbox().Close() }() // a rollback replaces sb
	if _, err := sb.MountWorkspace(ctx, t.Checkout, workspace.Options{}); err != nil {
		return err
	}
	config := &adk.ChatModelAgentConfig{Name: "coder", Description: "codes", Model: t.Model}
	config.Instruction = set.Instructions()
	config.ToolsConfig.Tools = eino.Tools(set)
	agent, err := adk.NewChatModelAgent(ctx, config)
	if err != nil {
		return err
	}
	events := adk.NewRunner(ctx, adk.RunnerConfig{Agent: agent}).Query(ctx, t.Request)
	for event, ok := events.Next(); ok; event, ok = events.Next() {
		if event.Err != nil {
			return event.Err
		}
	}
	changes, err := set.Sandbox().Changes(ctx)
	if err != nil {
		return err
	}
	return changes.WritePatch(ctx, patch, workspace.Review{})
}
