# The UI in Chinese, written by a model. A test checks that every text and option is here.
page:
  Train: 训练
  Sweep: 超参数搜索
  Evaluate: 评估
  Chat: 对话
  Export: 导出
  Runs: 运行记录
  Preview: 预览
  Start: 开始
  Stop: 停止
  Resume: 继续
  Restore its form: 恢复表单
  Run: 运行
  Compare with: 对比
  Metric of the first plot: 第一张图的指标
  Metric of the second plot: 第二张图的指标
  Final figures: 最终指标
  Training progress: 训练进度
  Log: 日志
  Rollouts: 采样轨迹
  Step: 步数
  Search: 搜索
  Show: 筛选
  Sort by: 排序
  Length: 长度
  All: 全部
  Truncated: 被截断的
  Failed: 失败的
  With tool calls: 含工具调用的
  Groups with equal rewards: 奖励全部相同的组
  Groups with unequal rewards: 奖励不全相同的组
  "step {}": 第 {} 步
  "Mean reward, {} to {}, in steps {} to {}. Click a point to read it.": 平均奖励：{} 至 {}（第 {} 至 {} 步）。点击任一点可查看该步。
  "Rollouts: {} · groups: {}": "{} 条轨迹 · {} 组"
  Previous step: 上一步
  Next step: 下一步
  All steps: 所有步
  All prompts: 所有提示词
  Follow this prompt: 跟踪此提示词
  "page {} of {}": 第 {} 页，共 {} 页
  Previous page: 上一页
  Next page: 下一页
  "Branch {}": 分支 {}
  "Earlier messages: {}": 之前的 {} 条消息
  reward: 奖励
  advantage: 优势
  tokens: token 数
  characters: 字符数
  ended by: 结束原因
  not recorded: 未记录
  tool call: 工具调用
  A step is a whole number. Leave it empty for all.: 步数须为整数；留空则显示所有步。
  No rollouts have been written so far.: 目前还没有写出任何轨迹。
  "Set `log_completions: true` to record rollouts.": "设置 `log_completions: true` 即可记录轨迹。"
  "Lines of completions.jsonl that cannot be read: {}": completions.jsonl 中有 {} 行无法读取
  Load: 加载
  Unload: 卸载
  Clear: 清空
  Attach an image: 附加图片
  Message: 消息
  Send: 发送
  System prompt: 系统提示词
  Model A: 模型 A
  Model B: 模型 B
  Pick a model, a run or a checkpoint: 选择模型、运行或检查点
  "{} (downloaded)": "{}（已下载）"
  All other settings: 其他全部设置
  Other keys, as YAML or flags; a pasted config fills the form: 其他参数（YAML 或命令行形式）；粘贴的配置会填入表单
  Environment variables, as NAME=value: 环境变量（NAME=value）
  The same as a command: 等效命令
  The same as YAML: 等效 YAML
  It saves a checkpoint, and then stops.: 保存检查点后即停止。
  "step {} of {}": 第 {} 步，共 {} 步
  "{} left": 剩余 {}
  pending: 等待中
  running: 运行中
  stopping: 正在停止
  stopped: 已停止
  succeeded: 已完成
  failed: 失败
  unfinished: 未完成
  Its folder holds another run, which this job has not changed.: 其目录中是另一次运行，本任务未改动它。
  Resume continues its unfinished trials.: 点击“继续”可接着运行未完成的试验。
  It did not finish. Restore its form to start it again.: 未能完成。恢复表单后可重新开始。
  "Resume continues from {}.": 点击“继续”可从 {} 接着训练。
  It saved no checkpoint, so Resume starts it again.: 未保存检查点，点击“继续”将重新开始。

options:
  # The model
  model_revision: 模型在仓库中的分支、标签或提交。
  cache_dir: 模型的下载目录。
  model_name_or_path: 模型目录、运行目录、检查点、仓库 ID 或内置名称。
  adapter_name_or_path: 依次加载的适配器。
  torch_dtype: 计算精度。硬件原生支持时，auto 即 bfloat16。
  trust_remote_code: 运行模型自带的 Python 代码。
  quantization_bit: 以 4 或 8 位存放基座；0 为不量化（默认沿用运行目录）。
  quantization_type: 4 位量化的格式。
  double_quantization: 4 位量化时，缩放系数也量化。
  rope_scaling: 把位置编码拉伸到 cutoff_len（默认沿用运行目录）。
  flash_attn: 注意力算子。设备支持时，auto 即 torch 的 FlashAttention。
  upcast_layernorm: 归一化层用 float32 计算。
  image_max_pixels: 图片缩放后的像素数上限（默认由模型的处理器决定）。
  image_min_pixels: 图片缩放后的像素数下限（默认由模型的处理器决定）。
  image_processor_kwargs: "图片处理器的其他设置，例如 {do_image_splitting: false}。"
  template: 模板名称或 .jinja 文件（默认用模型自带的对话模板）。
  default_system: 对话没有系统提示词时使用的提示词。
  enable_thinking: 回答是否先输出推理（默认由模板决定）。
  chat_template_kwargs: "传给对话模板的变量，例如 {reasoning_effort: low}。"
  # Data
  dataset: 数据：文件、目录、通配符、URI、仓库 ID 或注册名。
  dataset_dir: dataset_info.json 所在的目录。
  subset: 仓库数据集的子集；也可写成 id:subset。
  split: 仓库数据集或目录的划分（默认 train）。
  columns: "各字段所在的列，如 {prompt: ask, response: reply}。"
  max_samples: 每个数据集只读这么多行。
  media_dir: 图片路径的起始目录或 URI（默认为数据文件所在目录）。
  image_hosts: 允许从中获取图片 URL 的主机（默认不获取）。
  streaming: 边训练边读取和分词，需要 max_steps。
  tokenized_path: 保存分词结果以便复用的目录。
  overwrite_cache: 重新分词并覆盖已保存的结果。
  preprocessing_num_workers: 同时分词的进程数（默认每个空闲核心一个）。
  cutoff_len: 一条序列最多的词元数。
  truncation_strategy: 超长样本的处理方式（默认纯文本切分，其余丢弃）。
  reserved_label_len: 截断时至少给回答留下的长度。
  mix_strategy: 多个数据集的合并方式。
  interleave_probs: 交错时各数据集的权重（默认轮流）。
  num_samples: 每个数据集抽取的行数，不足则重复。
  disable_shuffling: 按文件顺序训练。
  buffer_size: 流式读取时一起打乱的行数。
  packing: 用完整样本把每步填满 global_batch_size × cutoff_len 个词元。pt 默认开启。
  loss_scale: 训练哪些词元：每个回答、最后一个回答或全部。
  mask_history: 等同于 loss_scale 取 last_round。
  train_on_prompt: 等同于 loss_scale 取 all。
  # Tuning
  finetuning_type: 训练哪些权重。
  lora_rank: 适配器的秩（默认 8；vera 256，miss 64）。
  lora_alpha: 适配器按 alpha / rank 缩放（默认秩的两倍）。
  lora_dropout: 适配器输入的丢弃率。
  lora_target: 模块名；all 为语言模型的线性层和专家（不含路由器和输出头），default 为该系列的惯用模块。
  additional_target: 另外完整训练的模块。
  use_rslora: 按 alpha / sqrt(rank) 缩放。
  use_dora: 分别训练权重的长度和方向。
  init_lora_weights: 适配器的初始化方式。
  peft_config: "PEFT 配置的其他参数，如 {n_frequency: 500}。"
  create_new_adapter: 合并已有适配器并新建一个，而不是继续训练。
  freeze_trainable_layers: 训练最后 n 层；负数为最前面的层。
  freeze_trainable_modules: freeze 所训练的层中参与训练的部分，如 mlp。
  use_llama_pro: 对已用 LLaMA-Pro 扩展的模型，只微调等间隔的新增块，其数量为 freeze_trainable_layers。
  llamapro_num_new_blocks: llamapro 新增并训练的块数。
  llamapro_num_groups: LLaMA-Pro 把各层分成的组数，每组之后加入等量的新块（默认每块一组）。
  lisa_activated_layers: LISA：全量微调时每次只训练随机抽取的这么多层；0 为全部训练。
  lisa_step_interval: LISA 每隔多少优化步重新抽取层。
  oft_rank: 每个 OFT 旋转的分块数；0 表示由 oft_block_size 决定。
  oft_block_size: OFT 旋转中每个分块的宽度（未设 oft_rank 时默认 32）。
  module_dropout: 训练时 OFT 分块被置为恒等变换的比例。
  add_tokens: 要添加（若不存在）并训练的词元。
  freeze_vision_tower: 冻结视觉编码器；设为 false 时，其线性层加上适配器，没有适配器则全量训练。
  freeze_multi_modal_projector: 冻结视觉编码器与语言模型之间的投影层。
  freeze_language_model: 冻结语言模型，只训练视觉编码器或投影层。
  gradient_checkpointing: 重算激活值以节省内存（默认仅在 GPU 上且内存估算表明需要时开启）。
  shift_attn: 用移位稀疏注意力（S2-Attn）训练。
  neftune_noise_alpha: 训练时加在嵌入上的噪声。
  router_aux_loss_coef: 混合专家模型负载均衡损失的权重。
  enable_liger_kernel: 使用 Liger 的融合归一化、MLP 和 RoPE。
  use_unsloth: 由 Unsloth 加载模型并添加 LoRA。
  # The optimiser and batches
  learning_rate: 峰值学习率（默认 full 和 freeze 为 1e-5，其他 1e-4）。
  vit_lr: 视觉编码器的峰值学习率（默认同 learning_rate）。
  aligner_lr: 投影层的峰值学习率（默认同 learning_rate）。
  lr_scheduler_type: 学习率的变化方式。
  lr_scheduler_kwargs: "学习率调度的参数，如 {min_lr_rate: 0.1}。"
  warmup_steps: 预热步数；小于 1 为比例。
  weight_decay: 解耦的权重衰减；不作用于偏置和归一化层。
  max_grad_norm: 梯度裁剪的范数；0 为不裁剪。
  optim: AdamW，状态为 32 位或 8 位。
  adam_beta1: AdamW 一阶矩的衰减率。
  adam_beta2: AdamW 二阶矩的衰减率。
  adam_epsilon: 加在 AdamW 分母上的常数。
  loraplus_lr_ratio: LoRA+：B 矩阵的学习率倍数。
  use_muon: 用 Muon 更新各层的矩阵。
  use_galore: 以低秩形式保存各层矩阵的 AdamW 状态。
  galore_rank: GaLore 的秩。
  galore_update_interval: 每隔多少次更新重新投影。
  galore_scale: 投影后更新量的倍数。
  global_batch_size: 每步的样本数，GRPO 中为生成结果数（默认单设备批大小 × 梯度累积步数 × 进程数）。
  per_device_train_batch_size: 每个进程每个累积步的样本数；是 global_batch_size 默认值的一个因子。
  gradient_accumulation_steps: 梯度累积步数；是 global_batch_size 默认值的一个因子。
  max_tokens_per_pass: 一个微批次的词元数上限，用于权衡内存与速度。
  # The run
  output_dir: 运行目录：路径或 URI（默认 saves/阶段-日期-时间）。
  overwrite_output_dir: 替换目录中已有的运行；设置相同且未完成的运行会继续。
  resume_from_checkpoint: 从该检查点继续；给运行目录则取其最后一个。
  resume_only_model: 只取权重，从第 0 步开始。
  num_train_epochs: 训练轮数。
  max_steps: 训练步数，取代轮数；-1 为不设。
  seed: 权重、数据顺序、丢弃和采样的随机种子。
  logging_strategy: 何时写日志：每 logging_steps 步（steps）、每轮（epoch），或仅在验证和结束时（no）。
  logging_steps: 每隔多少步写一行日志；小于 1 时为总步数的比例。
  save_strategy: 何时保存检查点：每 save_steps 步（steps）、每轮（epoch）、验证结果创新高时（best），或不保存（no）。
  save_steps: 每隔多少步保存检查点；小于 1 时为总步数的比例。
  save_total_limit: 只保留最近这么多个检查点，以及最好的一个。
  report_to: tensorboard、wandb、mlflow、swanlab 中的任意几个。
  callbacks: 每记录一行日志就在驱动进程上调用的函数，写作 file.py:function；返回 "stop" 则结束训练。
  run_name: 在 report_to 各平台上的名称（默认目录名）。
  num_workers: 训练进程数，或随集群伸缩的范围如 2-8（默认每个 GPU 一个，或一个占用全部核心）。
  sequence_parallel_size: 分担同一条序列的进程数。
  resources_per_worker: "每个进程的 Ray 资源，如 {GPU: 1} 或 {CPU: 4}。"
  deepspeed: zero0 至 zero3、zero2_offload、zero3_offload，或 DeepSpeed 的 JSON 文件。
  device_memory: 每块显卡的显存，单位 GiB，用于规划放置（默认自动检测）。
  resource_timeout: 等待新节点或被占用资源的秒数。
  max_failures: 故障后重启的次数；-1 为不限。
  stall_timeout: 进程停滞多少秒后被替换。
  deployments: policy、reward、reference、teacher、functions 各自的 num_replicas、target_requests、num_gpus、num_cpus 或 local。
  # Evaluation in a run
  eval_dataset: 验证数据，写法同 dataset。
  eval_split: eval_dataset 的划分（默认依次取 validation、test、train）。
  val_size: 改为从 dataset 留出：行数，小于 1 为比例。
  eval_steps: 每隔多少步验证；小于 1 时为总步数的比例（默认每轮）。
  eval_on_start: 第一步之前也验证。
  do_train: 关闭则只验证或预测，不保存模型。
  do_eval: 每轮及结束时验证（默认有验证数据即验证）。
  do_predict: 写出最终模型在每条验证样本上的结果。
  load_best_model_at_end: 保存验证结果最好的模型。
  early_stopping_steps: 连续这么多次验证没有提升即停止。
  metric_for_best_model: load_best_model_at_end 和 early_stopping_steps 依据的指标；有奖励的运行默认为 reward。
  greater_is_better: 指标是否越大越好（默认是，损失、困惑度、散度、长度和被拒回答的奖励除外）。
  predict_with_generate: 让最终模型回答验证样本，并计算 BLEU 和 ROUGE。
  # Generation
  max_new_tokens: 回答最多的词元数。未设置时，`serve` 和 `chat` 可写到上下文末尾。
  do_sample: 关闭则取概率最大的词元。
  GenerationSettings.temperature: 采样温度；0 为贪心。
  temperature: 采样和训练时的温度。
  top_p: 在累计概率这么多的词元中采样。
  top_k: 在这么多个词元中采样；0 为全部。
  repetition_penalty: 大于 1 时降低已出现词元的概率。
  num_beams: 大于 1 时，贪心回答改用束搜索，逐条进行。
  length_penalty: 束的得分中长度的幂次。
  infer_backend: 推理引擎：基于 transformers 模型的内置引擎，或 vLLM。
  max_num_seqs: 一个副本同时生成的回答数（默认 64，GPU 256）。
  prefill_chunk_size: 采样时一次前向计算的词元数（默认 512，GPU 4096）。
  kv_cache_tokens: 一个副本的 KV 缓存大小（默认 2 GiB，或权重和激活之外的显存）。
  cuda_graphs: 内置引擎解码时使用 CUDA Graph（默认在 GPU 上且模型支持时开启）。
  vllm_config: vLLM 引擎的其他参数。
  # Preferences
  center_rewards_coefficient: 把每对得分之和拉向 0 的权重。
  pref_beta: 偏好间隔的系数；orpo 中为几率项的系数。
  KtoSettings.pref_beta: 对数比的系数。
  SimpoSettings.pref_beta: 平均对数概率之差的系数。
  pref_ftx: 加入的优选回答平均交叉熵的权重。
  dpo_label_smoothing: 一对样本标反的概率。
  pref_loss: 损失名称，或自定义的 file.py:function。
  KtoSettings.pref_loss: 损失函数。
  CpoSettings.pref_loss: sigmoid、hinge、ipo，或自定义的 file.py:function。
  loss_weights: 各损失的权重（默认均为 1）。
  rpo_alpha: 加入的全部优选词元交叉熵的权重。
  ld_alpha: 较长回答多出的词元的权重。
  discopop_tau: discopop 门控的温度。
  kto_chosen_weight: 正样本的权重。
  kto_rejected_weight: 负样本的权重。
  cpo_alpha: 全部优选词元交叉熵的权重。
  simpo_gamma: 目标间隔。
  ref_model: 参考模型（默认训练开始时的策略）。
  ref_model_adapters: 参考模型的适配器；未给 ref_model 时加在策略的基座上。
  ref_model_revision: 参考模型的分支、标签或提交。
  ref_model_quantization_bit: 参考模型的量化位数。
  # Sharing a GPU
  sleep_level: 共用 GPU 的采样引擎在两次采样之间释放什么：0 不释放，1 和 2 释放 KV 缓存和权重（默认只释放 KV 缓存）。
  offload_model: 采样期间把训练模型的权重移到内存。
  offload_optimizer: 采样期间把优化器状态移到内存。
  # Rollouts
  max_completion_length: 采样回答最多的词元数。
  async_generate: 训练这一步的同时采样下一步。
  max_staleness: async_generate 下采样权重最多落后的步数。
  staleness_weight_cap: 修正过时采样权重时，单个词元重要性权重的上限。
  log_completions: 写出 completions.jsonl，并打印部分回答及奖励。
  num_sample_generations: 一次运行中 log_completions 打印的次数。
  server_timeout: 奖励或教师服务不可用时等待的秒数。
  use_vllm: 按 vllm_mode 采样，而不用 Ray Serve。
  vllm_mode: 用已运行的 vLLM 服务，或在训练进程内采样。
  vllm_server_base_url: vLLM 服务的地址。
  vllm_server_host: vLLM 服务的主机，代替 vllm_server_base_url。
  vllm_server_port: vllm_server_host 上 vLLM 服务的端口。
  vllm_server_timeout: vLLM 服务不可用时等待的秒数。
  tools: 模型可以调用的函数，各写作 file.py:function。
  environment_factory: 环境类（file.py:Class），实例存活一个回合，其方法即工具；也可按名称给出多个，由各行的 environment 选择。
  max_tool_calling_iterations: 一个回合中执行工具调用的最多轮数。
  multi_turn_scheduler: 在各轮之间回复模型的函数，写作 file.py:function。
  agent: 通过 OpenAI 兼容端点完成一个回合并返回奖励的函数，写作 file.py:function。
  max_turns: 模型最多的轮数。
  completion_length_limit_scope: max_completion_length 限制每一轮还是总和。
  episode_timeout: 一个回合（含采样）最多的秒数。
  tool_timeout: 一轮工具调用，或环境的 reset、close 最多的秒数。
  max_concurrent_episodes: 每个 worker 同时进行的回合数，各占一个进程（默认按空闲内存的一半，至多 256）。
  # PPO
  ppo_epochs: 每步采样结果的训练遍数。
  ppo_buffer_size: 每遍的更新次数；一步采样这么多个全局批次。
  kl_coef: KL 惩罚的权重。
  ppo_target: 调节 kl_coef 所瞄准的单个回答的 KL（默认不调节）。
  ppo_score_norm: 按迄今全部得分做标准化。
  ppo_whiten_rewards: 把一步的词元奖励缩放到方差为 1。
  critic: 策略上的价值头，或由奖励模型初始化的独立模型。
  cliprange: 策略损失的裁剪范围（PPO）。
  cliprange_value: 价值损失的裁剪范围（PPO）。
  vf_coef: 价值损失的权重。
  gamma: 折扣因子。
  lam: GAE 的 lambda。
  missing_eos_penalty: 回答未结束时扣除的得分。
  # Rewards
  reward_model: rm 运行目录、Hugging Face 序列分类模型或打分接口的 URL，可多个。
  reward_model_adapters: 奖励模型的适配器，按顺序。
  reward_model_revision: 奖励模型的分支、标签或提交。
  reward_model_quantization_bit: 奖励模型的量化位数。
  reward_model_type: lora 表示加在策略的基座上（默认由名称和文件判断）。
  reward_funcs: accuracy、format、cosine、repetition、soft_overlong、environment，或自定义的 file.py:function。
  reward_weights: 先各函数、后各模型的权重（默认均为 1）。
  reward_timeout: 奖励函数或调度函数一次调用的秒数上限。
  reward_num_workers: 每个训练进程或副本运行奖励函数的进程数。
  cosine_max_len: cosine 奖励终止的长度（默认 max_completion_length）。
  cosine_min_len_value_correct: 短而正确的回答的 cosine 奖励。
  cosine_max_len_value_correct: 长而正确的回答的 cosine 奖励。
  cosine_min_len_value_wrong: 短而错误的回答的 cosine 奖励。
  cosine_max_len_value_wrong: 长而错误的回答的 cosine 奖励。
  repetition_n_grams: repetition 统计的连续词数。
  repetition_max_penalty: 全部重复时的奖励。
  soft_max_length: soft_overlong 降到 -1 的长度（默认 max_completion_length）。
  soft_cache_length: soft_overlong 在 soft_max_length 之前多少个词元开始下降。
  # GRPO
  num_generations: 每个提示的回答数。
  num_generations_eval: 验证时每个提示的回答数。
  num_iterations: 每步回答的训练遍数。
  generation_batch_size: 一步采样的回答数，为全局批次的整数倍。
  steps_per_generation: 一步采样的微批次数（默认梯度累积步数）。
  dynamic_sample: 替换奖励全部相同的提示。
  max_resample_times: 最多再抽取的批次数。
  loss_type: 策略项的形式及其平均方式，或自定义的 file.py:function。
  SftSettings.loss_type: SFT 的损失函数，或自定义的 file.py:function。
  beta: 相对参考模型的 KL 的权重。
  advantage_estimator: 优势的基线。
  scale_rewards: 用谁的标准差缩放优势（默认由估计方法决定）。
  kl_in_reward: KL 计入奖励而非损失（默认除 grpo 外均如此）。
  epsilon: 概率比低于 1 的上限。
  epsilon_high: 概率比高于 1 的上限（默认 epsilon）；cispo 中为其封顶值（默认 5）。
  delta: 优势为负时概率比的封顶值。
  importance_sampling_level: 概率比的计算粒度。
  top_entropy_quantile: 只训练最不确定的这一比例的词元。
  log_entropy: 记录熵，需多一次前向计算。
  overlong_filter: 不训练被截断的回答。
  off_policy_sequence_mask_delta: 差回答的平均对数概率下降超过此值即跳过。
  teacher_kl_coef: 教师信号的权重。
  tau_pos: sapo 门控对好回答的陡峭程度。
  tau_neg: sapo 门控对差回答的陡峭程度。
  fipo_decay_rate: fipo 未来项的半衰期，以词元计。
  fipo_clip_range: fipo 影响权重偏离 1 的上限；0 为不限。
  fipo_clip_high_only: fipo 影响权重不低于 1。
  fipo_safety_threshold: 概率比超过此值时，差词元的权重限于 0.8 至 1。
  real_tau: real 得分的温度。
  vespo_k_pos: vespo 权重对好回答的幂次。
  vespo_lambda_pos: vespo 权重对好回答的衰减率。
  vespo_k_neg: vespo 权重对差回答的幂次。
  vespo_lambda_neg: vespo 权重对差回答的衰减率。
  # Distillation
  teacher_model: 词表相同的教师模型（gkd 默认为学生自身）。
  teacher_adapters: 教师模型的适配器，按顺序。
  teacher_model_revision: 教师模型的分支、标签或提交。
  teacher_model_server: 改用教师服务的 URL，或带 url 和 tags 的列表。
  teacher_tag_key: 按标签为样本选择教师服务的列。
  teacher_deepspeed: 教师模型的 DeepSpeed 预设或文件。ZeRO-3 下各训练进程共用一份，按需分布到多张 GPU；zero3_offload 还会把它移到内存。
  offload_teacher_model: 教师模型不计算时把它的权重移到内存。
  lmbda: 一步用学生自己的回答训练的概率。
  GkdSettings.beta: 0 为 KL(教师 || 学生)，1 为 KL(学生 || 教师)。
  sft_alpha: 加入的样本回答交叉熵的权重。
  seq_kd: 不用学生回答的各步改用教师的回答训练。
  gkd_logits_topk: 只比较教师概率最大的这么多个词元。
  # eval
  task: mmlu、ceval、cmmlu，或自己的选择题文件或目录；或 lm-eval 的任务名或 YAML 文件，以逗号分隔。
  task_dir: 基准数据所在的目录或 zip（默认 ./evaluation，否则从仓库下载），或 lm-eval 任务的目录。
  subjects: 只评估这些科目（默认全部）。
  lang: 提示词的语言（默认 ceval 和 cmmlu 为 zh，其余为 en）。
  n_shot: 每题之前的示例数（默认 5，lm-eval 任务用其自身的设置）。
  apply_chat_template: 用对话模板提出 lm-eval 任务的问题。
  fewshot_as_multiturn: 使用对话模板时，每个示例单独作为一轮。
  fewshot_random_seed: lm-eval 任务抽取示例的随机种子。
  system_instruction: lm-eval 任务每题之前的系统提示词。
  gen_kwargs: 覆盖 lm-eval 任务的生成参数。
  think_end_token: 结束推理的文本；lm-eval 任务只评估其后的内容。
  confirm_run_unsafe_code: 允许 lm-eval 任务在本机运行模型写的代码（没有沙箱）。
  PassAtSettings.num_generations: 每行采样的回答数（默认为最大的 pass_at_k，或 1）。
  pass_at_k: 要估计 pass@k 的各个 k（默认为 num_generations）。
  TaskSettings.cutoff_len: 提示词最多的词元数（默认模型的上限）。
  save_dir: 保存结果的新目录（默认 saves/eval-日期-时间）。
  ReplicaSettings.seed: 采样和抽取示例的随机种子。
  ReplicaSettings.num_workers: 模型副本数（默认每个 GPU 一个，或一个占用全部核心）。
  # export
  export_dir: 写入的目录，路径或 URI；必须不存在或为空。
  export_size: 单个分片的上限，单位 GB。
  export_gguf: 另外写出该 llama.cpp 类型（如 f16、q8_0、q4_k_m）的 GGUF 文件和 Ollama 的 Modelfile。
  llama_cpp_dir: llama.cpp 的源码目录或安装目录，用其中的程序转换、量化并检查 GGUF（默认：PATH 中的程序）。
  push_to_hub: 把目录上传到 hub_model_id。
  hub_model_id: 仓库，写作 owner/name。
  hub_private_repo: 新建的仓库是否私有。
  # sweep
  space: 每个参数写 grid 或 choice 加列表，或 uniform、loguniform、randint 加两端（默认搜索学习率、秩、alpha、丢弃率和目标模块）。
  metric: 验证指标（默认该阶段的损失、准确率或奖励）。
  mode: 指标取小还是取大（默认由指标决定）。
  search: 取点方式（默认全为 grid 时用网格，否则用 tpe）。
  scheduler: 是否提前终止差的试验（默认 asha，网格除外）。
  SweepSettings.num_samples: 每个网格点抽取的次数（默认共 16 个试验）。
  time_budget_s: 多少秒后不再开始新试验。
  max_concurrent_trials: 同时进行的试验数（默认现有节点所能容纳的数量）。
  grace_period: 试验至少完成这一比例的步数才可被终止。
  reduction_factor: ASHA 每这么多个试验保留一个。
  SweepSettings.seed: 搜索的随机种子，不影响训练。
