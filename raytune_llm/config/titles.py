"""The title of each section of settings, for docs/options.md and the UI."""

from typing import Any, NamedTuple

from raytune_llm.config import (
    benchmark,
    cluster,
    commands,
    data,
    evaluation,
    grpo,
    model,
    online,
    optimizer,
    preference,
    rewards,
    run,
    sampling,
    serve,
    stages,
    sweep,
    teacher,
)
from raytune_llm.config.grpo import GrpoSettings


class Words(NamedTuple):
    en: str
    zh: str


TITLES: dict[Any, Words] = {
    model.ModelSettings: Words("Model", "模型"),
    data.TemplateSettings: Words("Template", "对话模板"),
    data.DataSettings: Words("Data", "数据"),
    data.SourceSettings: Words("Input data", "待回答的数据"),
    data.LengthSettings: Words("Length", "长度"),
    data.OrderSettings: Words("Order", "顺序与混合"),
    data.MaskSettings: Words("Trained tokens", "参与训练的词元"),
    model.TuningSettings: Words("Tuning", "微调方法"),
    model.ForwardSettings: Words("The forward pass", "前向计算"),
    optimizer.OptimizerSettings: Words("Optimiser", "优化器"),
    run.BatchSettings: Words("Batches", "批次"),
    run.RunSettings: Words("The run", "运行"),
    cluster.ClusterSettings: Words("Cluster", "集群"),
    cluster.DeploymentSettings: Words("Deployments", "部署"),
    serve.DeviceSettings: Words("GPUs", "显卡"),
    evaluation.ReportSettings: Words("Reports", "实验记录"),
    evaluation.EvalSettings: Words("Evaluation", "验证"),
    evaluation.PredictSettings: Words("Predictions", "预测"),
    sampling.GenerationSettings: Words("Generation", "生成"),
    sampling.SamplerSettings: Words("The sampler", "采样引擎"),
    stages.SftSettings: Words("SFT", "SFT"),
    preference.RmSettings: Words("Reward modelling", "奖励建模"),
    preference.DpoSettings: Words("DPO", "DPO"),
    preference.KtoSettings: Words("KTO", "KTO"),
    preference.PairSettings: Words("ORPO", "ORPO"),
    preference.SimpoSettings: Words("SimPO", "SimPO"),
    preference.CpoSettings: Words("CPO", "CPO"),
    preference.ReferenceSettings: Words("Reference model", "参考模型"),
    online.RolloutSettings: Words("Rollouts", "采样"),
    sampling.OffloadSettings: Words("Sharing a GPU", "显存分时复用"),
    online.ServerSettings: Words("Servers", "外部服务"),
    online.ExternalServerSettings: Words("Reward servers", "奖励服务"),
    online.TurnSettings: Words("Turns", "多轮交互"),
    online.PpoSettings: Words("PPO", "PPO"),
    rewards.RewardSettings: Words("Rewards", "奖励"),
    rewards.RewardModelSettings: Words("Served reward model", "奖励模型"),
    grpo.GroupSettings: Words("Groups", "分组"),
    GrpoSettings: Words("GRPO", "GRPO"),
    teacher.TeacherSettings: Words("Teacher", "教师模型"),
    teacher.GkdSettings: Words("GKD", "GKD"),
    benchmark.TaskSettings: Words("Benchmark", "基准测试"),
    benchmark.HarnessSettings: Words("lm-eval tasks", "lm-eval 任务"),
    benchmark.PassAtSettings: Words("pass@k", "pass@k"),
    benchmark.OutputSettings: Words("Results", "结果"),
    serve.ReplicaSettings: Words("Model replicas", "模型副本"),
    serve.AdapterSettings: Words("Served models", "服务的模型"),
    serve.ApiSettings: Words("The API", "接口"),
    serve.InferSettings: Words("Batch inference", "批量推理"),
    commands.ExportSettings: Words("Export", "导出"),
    sweep.SweepSettings: Words("Sweeps", "超参数搜索"),
    commands.UiSettings: Words("The UI", "界面"),
}
