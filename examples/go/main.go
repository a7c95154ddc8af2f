// Runs a task on Workcell, shows its events, and resumes if the connection drops.
//
//	buf generate && go mod tidy
//	WORKCELL_TOKEN=... go run . 127.0.0.1:50051 "Write hello.txt"
package main

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"fmt"
	"log"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	agentv1 "workcell/gen/agent/v1"
)

const (
	maxFailuresInARow = 60
	retryPause        = 500 * time.Millisecond
)

// A follower reads one task's events, and knows where to go on from.
type follower struct {
	client   agentv1.AgentServiceClient
	request  *agentv1.RunTaskRequest
	taskID   string
	seen     uint64
	failures int
}

// open starts the task, or watches it once an event has named it. The request id makes a
// repeated start safe.
func (f *follower) open(ctx context.Context) (func() (*agentv1.Event, error), error) {
	if f.taskID == "" {
		stream, err := f.client.RunTask(ctx, f.request)
		return func() (*agentv1.Event, error) {
			reply, err := stream.Recv()
			return reply.GetEvent(), err
		}, err
	}
	request := &agentv1.WatchTaskRequest{TaskId: f.taskID, AfterSequence: f.seen}
	stream, err := f.client.WatchTask(ctx, request)
	return func() (*agentv1.Event, error) {
		reply, err := stream.Recv()
		return reply.GetEvent(), err
	}, err
}

func (f *follower) read(ctx context.Context) (*agentv1.Result, error) {
	ctx, hangUp := context.WithCancel(ctx)
	defer hangUp()
	next, err := f.open(ctx)
	if err != nil {
		return nil, err
	}
	for {
		event, err := next()
		if err != nil {
			return nil, err
		}
		f.failures = 0
		if event.Sequence != 0 { // live events have none, and are never replayed
			f.taskID, f.seen = event.TaskId, event.Sequence
		}
		// %q keeps a model's escape sequences from driving the terminal.
		switch kind := event.Kind.(type) {
		case *agentv1.Event_ToolCall:
			fmt.Printf("%d call %q\n", event.Sequence, kind.ToolCall.Name)
		case *agentv1.Event_ToolResult:
			fmt.Printf("%d result %q\n", event.Sequence, kind.ToolResult.Output+kind.ToolResult.Error)
		case *agentv1.Event_Finished:
			return kind.Finished.Result, nil
		}
	}
}

func (f *follower) follow(ctx context.Context) (*agentv1.Result, error) {
	for {
		result, err := f.read(ctx)
		// A service that stops under a call cancels it.
		dropped := status.Code(err) == codes.Unavailable || status.Code(err) == codes.Canceled
		if f.failures++; !dropped || f.failures > maxFailuresInARow {
			return result, err
		}
		fmt.Printf("connection lost; resuming after event %d\n", f.seen)
		time.Sleep(retryPause)
	}
}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: WORKCELL_TOKEN=... go run . ADDRESS GOAL")
	}
	// Off loopback, use grpc.WithTransportCredentials(credentials.NewTLS(nil)).
	connection, err := grpc.Dial(os.Args[1], grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	id := make([]byte, 16)
	if _, err := rand.Read(id); err != nil {
		log.Fatal(err)
	}
	task := follower{
		client:  agentv1.NewAgentServiceClient(connection),
		request: &agentv1.RunTaskRequest{RequestId: hex.EncodeToString(id), Goal: os.Args[2]},
	}
	token := "Bearer " + os.Getenv("WORKCELL_TOKEN")
	ctx := metadata.AppendToOutgoingContext(context.Background(), "authorization", token)
	result, err := task.follow(ctx)
	if err != nil {
		log.Fatal(err)
	}
	if result.Status != agentv1.TaskStatus_TASK_STATUS_SUCCEEDED {
		log.Fatalf("%s: %q", result.Error.GetReason(), result.Error.GetMessage())
	}
	fmt.Printf("answer %q\nchanged %q\n", result.Output, result.Patch.GetChangedFiles())
}
