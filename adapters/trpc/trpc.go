// Package trpc runs the code of an agent of trpc.group/trpc-go/trpc-agent-go in a sandbox.
//
//	agent := llmagent.New("coder", llmagent.WithModel(llm), llmagent.WithCodeExecutor(trpc.New(sb)))
package trpc

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
	"time"

	"trpc.group/trpc-go/trpc-agent-go/codeexecutor"

	"github.com/sandbox/sandbox"
)

const (
	// workspacesDir is where the guest has the framework's workspaces.
	workspacesDir  = "/tmp/trpc-workspaces"
	defaultTimeout = 5 * time.Minute
	maxOutput      = 64 << 10
)

// An Executor is the framework's code executor, and its engine for workspaces and skills. All its workspaces are
// directories of one sandbox, so give each user an Executor of their own. The limits are the sandbox's.
type Executor struct{ sb sandbox.Sandbox }

var _ codeexecutor.EngineProvider = (*Executor)(nil)

// New returns an executor that works in sb, and does not close it.
func New(sb sandbox.Sandbox) *Executor { return &Executor{sb} }

// CodeBlockDelimiter returns Markdown's fences.
func (*Executor) CodeBlockDelimiter() codeexecutor.CodeBlockDelimiter {
	return codeexecutor.CodeBlockDelimiter{Start: "```", End: "```"}
}

// ExecuteCode runs each block of Python or Bash as a script. Files last between the calls that have one ExecutionID.
func (e *Executor) ExecuteCode(
	ctx context.Context, input codeexecutor.CodeExecutionInput,
) (none codeexecutor.CodeExecutionResult, _ error) {
	inner := engine{e.sb}
	ws, err := inner.CreateWorkspace(ctx, input.ExecutionID, codeexecutor.WorkspacePolicy{})
	if err != nil {
		return none, err
	}
	var output strings.Builder
	for i, block := range input.CodeBlocks {
		name, mode, program, args, err := codeexecutor.BuildBlockSpec(i, block)
		if err != nil {
			fmt.Fprintln(&output, err)
			continue
		}
		name = path.Join(codeexecutor.DirRuns, rand.Text(), name)
		script := codeexecutor.PutFile{Path: name, Content: []byte(block.Code), Mode: mode}
		if err := inner.PutFiles(ctx, ws, []codeexecutor.PutFile{script}); err != nil {
			return none, err
		}
		result, err := inner.RunProgram(ctx, ws, codeexecutor.RunProgramSpec{Cmd: program, Args: append(args, name)})
		if err != nil {
			return none, err
		}
		output.WriteString(result.Stdout + result.Stderr)
		if result.TimedOut {
			fmt.Fprintf(&output, "[stopped after %v]\n", defaultTimeout)
		} else if result.ExitCode != 0 {
			fmt.Fprintf(&output, "[exit status %d]\n", result.ExitCode)
		}
	}
	return codeexecutor.CodeExecutionResult{Output: output.String()}, nil
}

// Engine returns the services for the framework's workspace and skill tools.
func (e *Executor) Engine() codeexecutor.Engine {
	inner := engine{e.sb}
	return codeexecutor.NewEngineWithCapabilities(inner, inner, inner, codeexecutor.Capabilities{
		Isolation: e.sb.Info().Isolation.String(), SupportsCleanEnv: true,
	})
}

// An engine is the framework's workspace manager, filesystem and runner.
type engine struct{ sb sandbox.Sandbox }

// layout has a workspace's directories, by the variables that name them.
var layout = map[string]string{
	codeexecutor.WorkspaceEnvDirKey: ".", codeexecutor.EnvSkillsDir: codeexecutor.DirSkills,
	codeexecutor.EnvWorkDir: codeexecutor.DirWork, codeexecutor.EnvOutputDir: codeexecutor.DirOut,
	codeexecutor.EnvRunDir: codeexecutor.DirRuns,
}

func (e engine) CreateWorkspace(
	ctx context.Context, id string, _ codeexecutor.WorkspacePolicy,
) (codeexecutor.Workspace, error) {
	name := sha256.Sum256([]byte(cmp.Or(id, rand.Text())))
	ws := codeexecutor.Workspace{ID: id, Path: fmt.Sprintf("%s/%.12x", workspacesDir, name)}
	for _, dir := range layout {
		if err := e.sb.Files().Mkdir(ctx, inside(ws, dir), 0); err != nil {
			return ws, err
		}
	}
	return ws, nil
}

func (e engine) Cleanup(ctx context.Context, ws codeexecutor.Workspace) error {
	if path.Dir(ws.Path) != workspacesDir {
		return fmt.Errorf("%q is not one of the executor's workspaces", ws.Path)
	}
	return e.sb.Files().RemoveAll(ctx, ws.Path)
}

// inside returns the guest's path for a name in a workspace, which no ".." leads out of.
func inside(ws codeexecutor.Workspace, name string) string {
	return path.Join(ws.Path, path.Clean("/"+name))
}

func (e engine) RunProgram(
	ctx context.Context, ws codeexecutor.Workspace, spec codeexecutor.RunProgramSpec,
) (codeexecutor.RunResult, error) {
	cmd := sandbox.Cmd{
		Args: append([]string{spec.Cmd}, spec.Args...), Dir: inside(ws, spec.Cwd), Env: map[string]string{},
		Stdin: strings.NewReader(spec.Stdin), Timeout: cmp.Or(spec.Timeout, defaultTimeout), MaxCapture: maxOutput,
	}
	for variable, dir := range layout {
		cmd.Env[variable] = inside(ws, dir)
	}
	maps.Copy(cmd.Env, spec.Env)
	if spec.CleanEnv {
		cmd.Args = slices.Concat(onlyWith(cmd.Env), cmd.Args)
		cmd.Env = nil
	}
	if err := e.sb.Files().Mkdir(ctx, cmd.Dir, 0); err != nil {
		return codeexecutor.RunResult{}, err
	}
	began := time.Now()
	result, err := e.sb.Exec(ctx, cmd)
	if errors.Is(err, sandbox.ErrCommandNotFound) {
		return codeexecutor.RunResult{Stderr: spec.Cmd + ": command not found\n", ExitCode: 127}, nil
	}
	return codeexecutor.RunResult{
		Stdout: asText(result.Stdout, result.StdoutDropped), Stderr: asText(result.Stderr, result.StderrDropped),
		ExitCode: result.ExitCode, Duration: time.Since(began), TimedOut: result.TimedOut,
	}, err
}

// onlyWith returns the start of a command that has no variables but env, and a PATH.
func onlyWith(env map[string]string) []string {
	args := []string{"/usr/bin/env", "-i", "--", "PATH=/usr/local/bin:/usr/bin:/bin"}
	for name, value := range env {
		args = append(args, name+"="+value)
	}
	return args
}

func asText(output []byte, dropped int64) string {
	text := strings.ToValidUTF8(string(output), "\uFFFD")
	if dropped > 0 {
		text += fmt.Sprintf("\n[%d bytes of the middle are left out]\n", dropped)
	}
	return text
}
