package interpreter_test

import (
	"context"
	"fmt"
	"log"
	"time"

	"github.com/sandbox/sandbox"
	"github.com/sandbox/sandbox/auto"
	"github.com/sandbox/sandbox/interpreter"
)

func ExampleStart() {
	ctx := context.Background()
	m, err := sandbox.Open(ctx, sandbox.Config{Providers: auto.Providers()})
	check(err)
	defer m.Close()
	sb, err := m.Create(ctx, sandbox.Spec{Image: "python:3.13-slim"})
	check(err)
	defer sb.Close()

	py, err := interpreter.Start(ctx, sb, interpreter.Options{Language: interpreter.Python})
	check(err)
	_, err = py.Run(ctx, "answer = 6 * 7", interpreter.RunOptions{})
	check(err)
	run, err := py.Run(ctx, "answer", interpreter.RunOptions{Timeout: time.Minute})
	check(err)
	if run.Error != nil {
		fmt.Println("the cell raised", run.Error)
	}
	for _, result := range run.Results {
		fmt.Println(result.Text)
	}
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
